"""Seconds per exchange with real sites, whose processes all run on this machine.

    python benchmarks/deployment.py [SET-UP ...]

The set-ups are three, delayed, twenty and stock. Each runs SCAFFOLD on a small MLP, behind nginx,
with TLS and node keys. As root, every host has a network namespace of its own.
"""

import asyncio
import json
import statistics
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, pairwise
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

WARM_UP = 2


@dataclass
class SetUp:
    title: str
    sites: int
    exchanges: int = 100
    delay_s: float = 0
    stock: bool = False


SET_UPS = {
    "three": SetUp("3 sites", 3),
    "delayed": SetUp("3 sites behind a delay of 50 ms each way", 3, delay_s=0.05),
    "twenty": SetUp("20 sites", 20, exchanges=40),
    "stock": SetUp("3 sites on Flower's own SuperNode and executor", 3, exchanges=3, stock=True),
}


async def relay(host, port, target, delay_s):
    """Passes TCP on, late. Unlike netem, it needs no kernel module."""

    async def carry(reader, writer):
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                loop.call_later(delay_s, writer.write, data)
        loop.call_later(delay_s, writer.close)

    async def connected(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", target)
        await asyncio.gather(carry(near_reader, far_writer), carry(far_reader, near_writer))

    await (await asyncio.start_server(connected, host, port)).serve_forever()


def put_behind_a_delay(federation, delay_s):
    from processes import free_port

    address = federation.server.address
    late = address._replace(port=free_port())
    for kit in federation.kits.values():
        settings = kit.path / "site.toml"
        settings.write_text(settings.read_text().replace(str(address), str(late)))
    words = sys.executable, Path(__file__).resolve(), "--relay", *late, address.port, delay_s
    federation.spawn("server", "relay", *words)


def cpu_seconds(supervisor):
    total, first = 0.0, psutil.Process(supervisor.pid)
    for process in (first, *first.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def play(federation, exchanges):
    """The median seconds, and the mean CPU seconds of the server and of one site."""
    from sites import scaffold

    settings = {"rounds": 100_000, "clients": {}, "quorum": len(federation.names)}
    path = federation.experiment("scaffold", scaffold("absent") | settings)
    words = federation.operator("submit", path, "--out", "run")
    submit = federation.spawn("server", "submit", *words)
    times, marks = federation.folder / "server/run/times.jsonl", []

    def played():
        assert submit.poll() is None, federation.log("submit")
        return times.read_text().count("\n") if times.exists() else 0

    for count in (WARM_UP, WARM_UP + exchanges):
        federation.wait(lambda count=count: played() >= count)
        marks.append((played(), {h: cpu_seconds(s) for h, s in federation.supervisors.items()}))
    (first, before), (last, after) = marks
    cpu = {host: (after[host] - before[host]) / (last - first) for host in after}
    lines = times.read_text().splitlines()[first - 1 : last]
    ends = [json.loads(line)["elapsed_s"] for line in lines]
    seconds = statistics.median(end - start for start, end in pairwise(ends))
    return seconds, cpu.pop("server"), statistics.mean(cpu.values())


def measure(set_up):
    from machines import machines
    from sites import write_tables

    def prepare(federation):
        if set_up.delay_s:
            put_behind_a_delay(federation, set_up.delay_s)

    with tempfile.TemporaryDirectory() as folder:
        tables = cycle(sorted(write_tables(Path(folder) / "tables").iterdir()))
        data = {f"site{number:02}": next(tables) for number in range(set_up.sites)}
        options = dict.fromkeys(data, ["--stock"] * set_up.stock)
        with machines(Path(folder), data, options, prepare) as federation:
            federation.wait_for_the_server()
            return play(federation, set_up.exchanges)


def main(names):
    if unknown := set(names) - SET_UPS.keys():
        sys.exit(f"There is no set-up {', '.join(unknown)}. Choose from {', '.join(SET_UPS)}.")
    print("| Set-up | Seconds | CPU seconds, server | CPU seconds, each site |\n|---|---|---|---|")
    for set_up in (SET_UPS[name] for name in names or SET_UPS):
        seconds, server, site = measure(set_up)
        print(f"| {set_up.title} | {seconds:.2f} | {server:.3f} | {site:.3f} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--relay"]:
        host, port, target, delay_s = sys.argv[2:]
        asyncio.run(relay(host, int(port), int(target), float(delay_s)))
    main(sys.argv[1:])
