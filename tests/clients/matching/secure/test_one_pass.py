"""One pass between two holders and the server, checked with every key in hand."""

import networkx as nx
import numpy as np
import pytest
from kit import shared
from scipy.sparse import csr_array
from scipy.stats import binomtest, chisquare

from fedlab.clients.matching.orbits import exact_orbits
from fedlab.clients.matching.secure import signs, vectors
from fedlab.clients.matching.secure.holder import NO_NODES, Holder, Profile, slot_nodes
from fedlab.clients.matching.secure.link import Link
from fedlab.clients.matching.secure.scores import mask
from fedlab.core import RunError, SiteRule
from fedlab.server.matching.secure.one_pass import ServerPass
from fedlab.workloads.matching.secure import layout
from fedlab.workloads.matching.secure.keys import Key
from fedlab.workloads.matching.secure.layout import Grid

RING = 2**64 - 1


class OnePass:
    """It keeps all that was sent. Both holders have anchors, so sketches and prices are on."""

    def __init__(self, profiles, place=0, number=1, alter=lambda step, questions: None):
        self.grid = grid = Grid(*(len(profile.features) for profile in profiles))
        self.header = {"number": [0, number, place], "last": False, "grid": list(grid)}
        self.holders, self.passes, self.alter = [], [], alter
        for side, profile in enumerate(profiles):
            link = Link.of(side, (0, 1, 0), b"shared", bytes([side]))
            prices = np.random.default_rng(side).uniform(-4, 4, grid[side])
            saved = {"prices": prices, "anchors": [np.arange(min(grid))], "bar": 36.0 + side}
            self.holders.append(Holder(profile, link, saved))
            self.passes.append(link.open(self.header))
        server = ServerPass(grid, Key(b"server").of(number))
        self.scores = [self.ask("scores", [{"header": self.header}] * 2)]
        self.shares = [server.shares(0, self.scores[0])]
        for piece in range(1, len(grid.pieces())):
            self.scores.append(self.ask("more_scores", self.shares[-1]))
            self.shares.append(server.shares(piece, self.scores[-1]))
        self.tags = self.ask("compare", self.shares[-1])
        self.queries = server.queries(self.tags, opens_round=place == 0)
        self.tokens = self.ask("choose", self.queries)
        self.slots = server.slots(self.tokens)

    def ask(self, step, questions):
        self.alter(step, questions)
        answers = [getattr(h, step)(q) for h, q in zip(self.holders, questions, strict=True)]
        self.alter(f"answer to {step}", answers)
        return answers

    def z(self):
        """From the two shares of 2^z."""
        rows = []
        for a, b in self.shares:
            first = Key(a["shares"]).draw(np.uint64, *b["shares"].shape)
            powers = (first.astype(object) + b["shares"].astype(object)) % RING
            rows.append(np.vectorize(int.bit_length)(powers) - 1)
            assert (powers == 2 ** rows[-1].astype(object)).all()
        return np.vstack(rows)

    def levels(self):
        this, pieces = self.passes[0], range(len(self.shares))
        return (self.z() + np.vstack([this.pad(0, p) + this.pad(1, p) for p in pieces])) % 64

    def numbers(self, side):
        sent = self.scores[0][side]["vectors"].astype(int)
        return (sent - mask(self.passes[side], side, sent.shape[1]) + 2**19) % 2**20 - 2**19


def profile_of(graph, features=None):
    adjacency = csr_array(nx.to_scipy_sparse_array(graph, dtype=np.float32, weight=None))
    if features is None:
        no_attributes = np.zeros((len(graph), 0))
        features = vectors.features(adjacency, exact_orbits(adjacency), no_attributes, None)
    return Profile(adjacency, features, NO_NODES, False, True, buckets=32)


def random_profiles(*sizes):
    profiles = []
    for nodes in sizes:
        rows = np.random.default_rng(0).random((nodes, 6)) ** 4
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        profiles.append(profile_of(nx.gnm_random_graph(nodes, 2 * nodes, seed=0), rows))
    return profiles


def best_partner(weights):
    """Bit by bit, whichever half of the numbers weighs more."""
    return sum(
        1 << bit
        for bit in range(len(weights).bit_length())
        if sum(w if j >> bit & 1 else -w for j, w in enumerate(weights)) > 0
    )


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    "sizes", [(1, 1), (2, 3), (1, 9), (7, 8), (16, 17), (65, 63), (64, 64), (129, 70), (127, 128)]
)
def test_a_pass_gives_what_the_plain_rule_gives(sizes, place, monkeypatch):
    monkeypatch.setattr(layout, "PIECE_PAIRS", 3000)  # the larger grids go in several pieces
    done = OnePass(random_profiles(*sizes), place)
    levels, exact = done.levels(), (done.numbers(0) @ done.numbers(1).T) >> 14
    excess = levels - exact
    assert excess.min() >= 0 and excess.max() <= 2 + 2 * place and levels.max() <= 58
    assert excess.size < 1000 or excess.max() == 2 + 2 * place

    weights = 2 ** levels.astype(object)
    rows, columns = ([best_partner(own) for own in table] for table in (weights, weights.T))
    mutual = {(i, j) for i, j in enumerate(rows) if j < len(columns) and columns[j] == i}
    orders = [this.order() for this in done.passes]
    found = map(slot_nodes, done.passes, map(np.arange, sizes), done.slots)
    assert set(zip(*found, strict=True)) == {(orders[0][i], orders[1][j]) for i, j in mutual}
    assert len(mutual) >= min(sizes) / 8
    for side, holder in enumerate(done.holders if place == 0 else ()):
        above = weights.sum(1 - side) > 2 ** (36 + side)
        assert holder.memory.above[orders[side]].tolist() == above.tolist()


@pytest.mark.parametrize("larger", [None, True])
@pytest.mark.parametrize("priced", [False, True])
def test_no_level_can_wrap_around(larger, priced):
    rng, sides = np.random.default_rng(0), []
    for side, graph in enumerate([nx.star_graph(80), nx.barabasi_albert_graph(81, 2, seed=0)]):
        adjacency = profile_of(graph).adjacency
        flag = None if larger is None else side == 0
        own = vectors.features(adjacency, exact_orbits(adjacency), rng.poisson(0.3, (81, 5)), flag)
        codes = vectors.anchor_codes(81, [np.arange(40)], 16, Key(bytes(32)))
        prices = rng.choice([-4.0, 4.0], 81) if priced else None
        own = vectors.with_sketch(adjacency @ codes, own, attributes=True)
        sides.append([vectors.whole_numbers(own, prices, 0, role) for role in range(2)])
    for u, v in [(sides[0][0], sides[1][1]), (sides[0][0], sides[0][1])]:
        assert (u @ v.T).min() >= 0 and (u @ v.T).max() < 57 * 2**14


def is_uniform(values, count):
    return chisquare(np.bincount(np.ravel(values), minlength=count)).pvalue > 1e-4


def view_of(done):
    """All that the server receives or can work out, as (values, how many there could be)."""
    a, b = done.tags
    agree = a["tags"] == b["tags"]
    assert agree.sum(1).max() == 1
    yield np.nonzero(agree)[1], 64
    top_bits = [np.unpackbits(own["top_bits"], count=len(agree)) for own in done.tags]
    yield 4 * agree.any(1) + 2 * top_bits[0] + top_bits[1], 8
    for side, partners in enumerate(done.grid.read(agree.any(1) ^ top_bits[0] ^ top_bits[1])[0]):
        yield partners % 16, 16
        yield done.queries[side]["above"], 2
    for side in range(2):
        sent = done.scores[0][side]
        yield from ((sent["vectors"] >> shift & 1023, 1024) for shift in (0, 10))
        yield (sent["vectors"][1:] - sent["vectors"][:-1]) >> 10 & 1023, 1024
        yield done.tags[side]["tags"].view(np.uint8), 256
        yield np.concatenate(done.tokens[side]["tokens"]).view(np.uint8), 256
    first, second = (own["corrections"].astype(int) for own in done.scores[0])
    yield 64 * first + second, 64 * 64
    yield 64 * done.z() + first, 64 * 64
    yield (done.tokens[0]["tokens"][0] ^ done.tokens[1]["tokens"][0]).view(np.uint8), 256


@pytest.mark.parametrize(
    "graph",
    [
        lambda: nx.read_edgelist(shared("data/graphs/yeast/yeast0.edges")),
        lambda: nx.star_graph(299),
        lambda: nx.empty_graph(300),
    ],
    ids=["yeast", "star", "empty"],
)
def test_all_that_the_server_receives_is_uniform(graph):
    done = OnePass([profile_of(graph())] * 2)
    assert all(is_uniform(values, count) for values, count in view_of(done))
    assert not is_uniform(done.levels(), 64) and not is_uniform(done.numbers(0) & 1023, 1024)


def test_the_order_of_the_slots_is_the_servers_own():
    done = OnePass(random_profiles(100, 100))
    tokens = (done.tokens[0]["tokens"][0] ^ done.tokens[1]["tokens"][0])[done.slots[0]]
    for ordered in (tokens, *done.slots):
        assert binomtest(int((ordered[1:] > ordered[:-1]).sum()), len(ordered) - 1).pvalue > 1e-4


def test_two_passes_on_one_input_share_no_mask():
    runs = [OnePass(random_profiles(100, 100), number=number) for number in (1, 2)]
    for side in range(2):
        first, second = (done.passes[side] for done in runs)
        assert is_uniform((mask(first, side, 40) - mask(second, side, 40)) & 1023, 1024)
        assert is_uniform((first.pad(side, 0) - second.pad(side, 0)) & 63, 64)
        veils = [signs.veil(this).partners[side] for this in (first, second)]
        assert is_uniform((veils[0] ^ veils[1]) % 8, 8)
        assert (first.order() == second.order()).sum() < 10
        assert (first.mix(side) == second.mix(side)).sum() < 10
        assert not np.isin(*(done.tokens[side]["tokens"][0] for done in runs)).any()
        assert np.isin(*(done.tags[side]["tags"] for done in runs)).sum() < 10


def test_a_round_that_is_played_again_repeats_no_tag_of_agreement():
    first, second = np.arange(9), np.arange(6)
    runs = [OnePass(random_profiles(9, 9), number=number) for number in (1, 2)]
    (a, b), (again, _) = ([h.agreement_tags(first, second) for h in r.holders] for r in runs)
    assert (a == b).tolist() == [True] * 6 + [False] * 3
    assert not np.isin(a, again).any()


def test_a_holder_answers_each_message_of_a_pass_once():
    done = OnePass(random_profiles(9, 9))
    holder = done.holders[1]
    with pytest.raises(SiteRule, match="already answered this pass number"):
        holder.scores({"header": done.header, "slots": done.slots[1]})
    for step, question in (("compare", done.shares[0]), ("choose", done.queries)):
        with pytest.raises(SiteRule, match="does not follow the protocol"):
            getattr(holder, step)(question[1])


@pytest.mark.parametrize(
    ("step", "key", "error"),
    [
        ("compare", "shares", SiteRule),
        ("choose", "queries", SiteRule),
        ("answer to scores", "vectors", RunError),
        ("answer to scores", "corrections", RunError),
        ("answer to compare", "tags", RunError),
        ("answer to choose", "tokens", RunError),
    ],
)
def test_an_array_of_the_wrong_size_is_refused(step, key, error):
    def alter(now, both):
        if now == step:
            given = both[1][key]
            both[1][key] = [own[1:] for own in given] if isinstance(given, list) else given[1:]

    with pytest.raises(error):
        OnePass(random_profiles(9, 9), alter=alter)
