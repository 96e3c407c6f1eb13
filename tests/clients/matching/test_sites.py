"""Real sites, in this process: each message meets a fresh client half, and only state lasts."""

import json

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from graphs import is_true, read_table, write_graphs

from fedlab import InputError
from fedlab.base.codec import pack, unpack
from fedlab.clients.site.keys import Channel, Credentials
from fedlab.core import Client, Node, Reply
from fedlab.protocol.config import load_experiment

NAMES = "alpha", "bravo"


class Sites:
    def __init__(self, folder, *overrides):
        write_graphs(folder, *NAMES)
        self.experiment = load_experiment({"workload": "graph-matching", "rounds": 7}, overrides)
        self.folder, self.states, self.round, self.sent = folder, {}, 0, []
        self.configs, peers = [], {}
        for party, name in enumerate(NAMES):
            key = X25519PrivateKey.generate()
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
            (folder / f"{name}.pem").write_bytes(
                key.private_bytes(*form, serialization.NoEncryption())
            )
            peers[party] = {"name": name, "public_key": key.public_key().public_bytes_raw().hex()}
            paths = {"data": f"{name}.edges", "identity-key": f"{name}.pem", "peers": "peers.json"}
            self.configs.append(
                {k: str(folder / v) for k, v in paths.items()} | {"partition-id": party}
            )
        (folder / "peers.json").write_text(json.dumps(peers))

    def half(self, party):
        return self.experiment.open_clients(
            Node(self.configs[party], False, self.folder / NAMES[party])
        )

    def alter(self, call):
        """What a dishonest server would change."""

    def call(self, call):
        self.alter(call)
        reply = Reply()
        for party in call.clients:
            half = self.half(party)
            half.prepare(self.agreed)
            given = unpack(pack([call.payload, call.each[party], self.states.get(party)]))
            client = Client(party, self.round, *given, self.experiment.seed)
            reply.add_one(party, getattr(half, call.step)(client))
            self.states[party] = client.state
            self.sent.append(pack([given[:2], reply.each[party].values]))
        return reply

    def note(self, text):
        pass

    def run(self):
        server = self.experiment.open_server()
        self.agreed = server.agree([self.half(p).describe(range(p, p + 1)) for p in range(2)])
        server.prepare(self.agreed)
        self.state = server.start()
        for self.round in range(1, server.total_rounds() + 1):
            self.state, _ = server.round(self.state, self)
        server.finish(self.state, self, self.folder / "server")

    def joined(self, file="matches.csv", key="match_id"):
        """The pairs that the two sites find when they put their files together."""
        tables = (
            {r[key]: r[name] for r in read_table(self.folder / name / file)} for name in NAMES
        )
        first, second = tables
        assert first.keys() == second.keys()
        return [(first[shared], second[shared]) for shared in first if shared]

    def use_secrets(self, *secrets):
        for party, secret in enumerate(secrets):
            (path := self.folder / f"secret{party}").write_text(secret)
            self.configs[party] = {"data": self.configs[party]["data"], "secret-file": str(path)}


@pytest.fixture
def sites(tmp_path):
    return Sites(tmp_path, "trust_region.steps=5", "matching.top_k=2")


def test_each_site_gets_its_own_names_and_a_shared_id(sites):
    sites.run()
    assert sum(is_true(*pair) for pair in sites.joined()) > 110
    candidates = sites.joined("candidates.csv", "candidate_id")
    assert len(candidates) == 240 and sum(is_true(*pair) for pair in candidates) > 110
    for own, other in (NAMES, NAMES[::-1]):
        assert all(other not in path.read_text() for path in (sites.folder / own).iterdir())
        assert f"{own}-".encode() not in b"".join(sites.sent)
    assert sites.states[0]["secret"] == sites.states[1]["secret"]
    assert sites.states[0]["secret"] not in b"".join(sites.sent)


def test_secrets_and_shuffles_are_not_seeded(tmp_path):
    runs = [Sites(tmp_path, "rounds=1", "matching.mode=refined") for _ in range(2)]
    for sites in runs:
        sites.run()
    assert runs[0].states[0]["secret"] != runs[1].states[0]["secret"]
    lengths = [np.linalg.norm(sites.state["features"][0], axis=1) for sites in runs]
    np.testing.assert_allclose(*map(np.sort, lengths))
    assert not np.allclose(*lengths)


def test_a_server_that_puts_itself_between_the_sites_is_caught(sites):
    # It knows every public key, and poses as each site to the other with a key of its own.
    pinned = Credentials.of_site(sites.configs[0], 2).pinned
    forged = Credentials(X25519PrivateKey.generate(), pinned)
    impostor, steps = Channel(1, bytes(32), forged), []

    def alter(call):
        steps.append(call.step)
        if call.step != "announce":
            call.payload = call.payload | {1: impostor.public_key}
        if call.step == "features":
            call.each[0][1] = impostor.offer_secret(call.payload)[0]

    sites.alter = alter
    with pytest.raises(InputError, match="client 0 cannot verify client 1"):
        sites.run()
    assert steps[-1] == "features" and max(map(len, sites.sent)) < 1000


def test_a_secret_file_can_stand_in_for_pinned_keys(sites):
    sites.use_secrets("ab" * 32, "ab" * 32 + "\r\n")
    sites.run()
    assert sum(is_true(*pair) for pair in sites.joined()) > 110
    sites.use_secrets("ab" * 32, "cd" * 32)
    with pytest.raises(InputError, match="secret files differ"):
        sites.run()
    sites.use_secrets("hunter2", "hunter2")
    with pytest.raises(InputError, match="fewer than 32 bytes"):
        sites.run()


@pytest.mark.parametrize(
    ("key", "file", "message"),
    [
        ("peers", None, "cannot tell its peers from the server"),
        ("peers", "truth.csv", "must be JSON"),
        ("identity-key", "bravo.pem", "pins another key"),
        ("identity-key", "truth.csv", "no X25519 key"),
        ("data", None, "has no graph"),
    ],
)
def test_a_site_that_is_set_up_wrongly_refuses_to_start(sites, key, file, message):
    sites.configs[0][key] = file and str(sites.folder / file)
    with pytest.raises(InputError, match=message):
        sites.half(0).describe(range(1))


@pytest.mark.parametrize("rows", [np.arange(3), np.zeros(50, int), np.arange(-20, 120)])
def test_a_site_refuses_too_few_anchors_and_repeated_ones(sites, rows):
    sites.alter = lambda call: call.step == "refine" and call.each[0].update({1: rows})
    with pytest.raises(InputError, match="refuses to sketch"):
        sites.run()


def test_a_site_can_ask_for_more_anchors_than_there_are_and_so_sketch_nothing(sites):
    steps = set()
    sites.configs[1]["min-anchors"], sites.alter = 1000, lambda call: steps.add(call.step)
    sites.run()
    assert "refine" not in steps and sum(is_true(*pair) for pair in sites.joined()) > 60


def test_a_graph_that_changes_during_a_run_is_noticed(sites):
    def alter(call):
        if call.step == "refine":
            with (sites.folder / "alpha.edges").open("a") as file:
                file.write("alpha-118 alpha-119\n")

    sites.alter = alter
    with pytest.raises(InputError, match="has changed since the run began"):
        sites.run()
