"""A federation of real processes: a server and some sites, each on a host of its own.

As root, a host is a network namespace that sees no other host's folder. Otherwise all share
loopback and the file system.
"""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import psutil
import tomli_w
from kit import FEDLAB
from processes import call, free_port, quiet_environment, wait_until

from fedlab.deploy import membership
from fedlab.deploy.kits import DEFAULT_CONTROL_PORT, Address, ServerKit, SiteKit

PATIENCE_S = 400


@contextmanager
def machines(folder, data, node_options=None, prepare=lambda federation: None):
    """`data` maps each site to its file, of which the site gets the only copy that it can see.

    `node_options` maps sites to more words for their nodes. `prepare` comes before any start.
    """
    hosts = "server", *data
    with ExitStack() as stack:
        namespaces = stack.enter_context(_namespaces(hosts))
        federation = Machines(folder, stack.enter_context(quiet_environment(folder / "home")))
        federation.build(namespaces, data, node_options or {})
        prepare(federation)
        stack.callback(federation.shut_down)
        for host in hosts:
            federation.start(host)
        yield federation


@contextmanager
def _namespaces(hosts):
    names, made = {host: f"fedlab-{os.getpid()}-{host}" for host in hosts}, []

    def ip(host, *words):
        subprocess.run(["ip", "-n", names[host], *words], check=True)

    try:
        for name in names.values():
            if not shutil.which("ip") or call("ip", "netns", "add", name).returncode:
                yield None
                return
            made.append(name)
        ip("server", "link", "add", "name", "lan", "type", "bridge")
        for number, host in enumerate(hosts, 1):
            if host != "server":
                peer = "peer", "name", "lan", "netns", names[host]
                ip("server", "link", "add", "name", f"to-{host}", "type", "veth", *peer)
                ip("server", "link", "set", f"to-{host}", "master", "lan", "up")
            ip(host, "address", "add", f"10.77.0.{number}/24", "dev", "lan")
            for device in ("lo", "lan"):
                ip(host, "link", "set", device, "up")
        yield names
    finally:
        for name in made:
            call("ip", "netns", "delete", name)


class Machines:
    def __init__(self, folder, environment):
        self.folder, self.environment, self.supervisors = folder, environment, {}

    def build(self, namespaces, data, node_options):
        self.namespaces, self._node_options = namespaces, node_options
        self.names, self.hosts = list(data), ["server", *data]
        address = Address("10.77.0.1", 8443) if namespaces else Address("127.0.0.1", free_port())
        control_port = DEFAULT_CONTROL_PORT if namespaces else free_port()
        membership.found(self.folder / "made", address, self.names, control_port)
        for host in self.hosts:
            (self.folder / host).mkdir()
            made = "server" if host == "server" else f"sites/{host}"
            shutil.move(self.folder / "made" / made, self.folder / host / "kit")
        self.server = ServerKit(self.folder / "server/kit")
        self.kits = {name: SiteKit(self.folder / name / "kit") for name in self.names}
        self.give(data)

    def give(self, data):
        self.data = {name: shutil.copy(data[name], self.folder / name) for name in self.names}

    def on(self, host, *command):
        """The words that run a command on a host."""
        if not self.namespaces:
            return [*map(str, command)]
        hide = "".join(f"mount -t tmpfs none {other} && " for other in self.hosts if other != host)
        script = f'cd "$0" && {hide} cd {host} && exec "$@"'
        inside = "ip", "netns", "exec", self.namespaces[host], "sh", "-c", script, self.folder
        return [*map(str, (*inside, *command))]

    def call(self, host, *command, **variables):
        options = {"env": self.environment | variables, "cwd": self.folder / host}
        return call(*self.on(host, *command), timeout=PATIENCE_S, **options)

    def spawn(self, host, log, *command):
        with (self.folder / f"{log}.log").open("a") as output:
            options = {"env": self.environment, "cwd": self.folder / host}
            return subprocess.Popen(
                self.on(host, *command), stdout=output, stderr=output, **options
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start(self, host):
        options = ["--data", self.data[host]] if host in self.names else []
        options += self._node_options.get(host, [])
        self.supervisors[host] = self.spawn(
            host, host, self.folder / host / "kit/start.sh", *options
        )

    def stop(self, host):
        self.supervisors[host].terminate()
        self.supervisors[host].wait(60)

    def shut_down(self):
        for supervisor in self.supervisors.values():
            supervisor.terminate()
        for supervisor in self.supervisors.values():
            supervisor.wait(60)

    def operator(self, *words):
        """The words of a `fedlab deploy` command on the server."""
        return *FEDLAB, "deploy", *words, "--kit", self.server.path

    def experiment(self, name, settings):
        (path := self.folder / "server" / f"{name}.toml").write_text(tomli_w.dumps(settings))
        return path

    def process(self, host, name):
        """The latest process of this name that the host's supervisor started."""
        numbers = re.findall(rf"Started {name}, process (\d+)", self.log(host))
        return psutil.Process(int(numbers[-1]))

    def kill(self, *processes):
        for process in processes:
            process.send_signal(signal.SIGKILL)

    def sent(self, name):
        log = self.kits[name].sent_log
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    @contextmanager
    def cut_off(self, name):
        rules = """
            add table inet cut
            add chain inet cut incoming { type filter hook input priority 0; }
            add chain inet cut outgoing { type filter hook output priority 0; }
            add rule inet cut incoming iifname lan drop
            add rule inet cut outgoing oifname lan drop
        """
        subprocess.run(self.on(name, "nft", "-f", "-"), input=rules, text=True, check=True)
        try:
            yield
        finally:
            subprocess.run(self.on(name, "nft", "delete", "table", "inet", "cut"), check=True)

    def wait(self, condition):
        try:
            wait_until(condition, PATIENCE_S)
        except AssertionError:
            logs = (
                f"{path.name}:\n{path.read_text()[-3000:]}" for path in self.folder.glob("*.log")
            )
            raise AssertionError("timed out\n" + "\n".join(logs)) from None

    def wait_for_the_server(self):
        self.wait(lambda: "Serving" in self.log("server"))
