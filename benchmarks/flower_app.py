"""One Flower app under `flwr run` and under `fedlab run`: rounds per second, and the weights.

python benchmarks/flower_app.py [--clients 100] [--rounds 10]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
APP = ROOT / "benchmarks/quickstart"
sys.path.insert(0, str(ROOT / "tests/support"))

from processes import call, quiet_environment  # noqa: E402


def measure(runner: str, clients: int, rounds: int, base: Path, *flags: str) -> dict:
    """The app's own clock, from the end of round 1, so that start-up counts for neither."""
    base = Path(tempfile.mkdtemp(dir=base))
    result, title = base / "result.pt", " ".join([runner, "run", *flags])
    config = [f"num-server-rounds={rounds}", f"min-nodes={clients}", f'result="{result}"']
    if runner == "flwr":
        federation = f"num-supernodes={clients} client-resources-num-cpus=1"
        words = ["--stream", "--run-config", " ".join(config), "--federation-config", federation]
    else:
        words = [f"clients.count={clients}", *(f"app.{word}" for word in config)]
    with quiet_environment(base / runner) as environment:
        started = time.perf_counter()
        done = call(runner, "run", APP, *words, *flags, cwd=base, env=environment, timeout=1800)
        whole_s = time.perf_counter() - started
    if not result.exists():
        sys.exit(f"{runner} run failed:\n{done.stdout}{done.stderr}")
    found = torch.load(result)
    speed = (rounds - 1) / (found["ends"][-1] - found["ends"][1])
    print(f"| `{title}` | {speed:.2f} | {whole_s:.0f} s | {os.getloadavg()[0]:.1f} |")
    return found | {"speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=10, help="at least 2")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, since the first round is not timed")
    print("| Command | Rounds per second | Whole command | Load |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as base:
        size = options.clients, options.rounds, Path(base)
        theirs = measure("flwr", *size)
        ours = measure("fedlab", *size), measure("fedlab", *size, "--engine=ray", "--workers=2")
    weights = theirs["weights"].items()
    gap = max((one["weights"][name] - w).abs().max() for one in ours for name, w in weights)
    ratios = " and ".join(f"{one['speed'] / theirs['speed']:.1f}" for one in ours)
    print(f"\nRatios {ratios}. The weights differ by {gap:.1e}.")
    if not gap < 1e-5:
        sys.exit("They did not compute the same thing.")


if __name__ == "__main__":
    main()
