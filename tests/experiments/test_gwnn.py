import pickle
import shutil

import networkx as nx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kit import client_states, model_bytes, shared
from papers import STRATEGIES, assert_same_weights, examples_of, new_module, plain_loop
from scipy.linalg import expm

import fedlab
from fedlab.core import InputError
from fedlab.experiments.gwnn.data import block_model
from fedlab.experiments.gwnn.planetoid import read_planetoid
from fedlab.experiments.gwnn.wavelets import heat, laplacian
from fedlab.experiments.reading import undirected
from fedlab.protocol.config import load_experiment

SMALL = {"data.blocks": 4}


def adjacency(graph):
    return undirected(np.array(graph.edges), len(graph))


def test_the_series_is_the_matrix_exponential():
    graph = nx.karate_club_graph()
    matrix = nx.normalized_laplacian_matrix(graph, weight=None).toarray()
    there, back = (heat(laplacian(adjacency(graph)), s, 10).toarray() for s in (1.0, -1.0))
    for ours, exact in ((there, expm(matrix)), (back, expm(-matrix)), (there @ back, np.eye(34))):
        assert abs(ours - exact).max() < 1e-8


def test_a_transform_reaches_as_many_hops_as_its_order():
    hops = abs(np.arange(70)[:, None] - np.arange(70))
    transform = heat(laplacian(adjacency(nx.path_graph(70))), -1.0, 4).toarray()
    assert ((transform != 0) == (hops <= 4)).all()


def test_an_isolated_node_keeps_to_itself():
    transform = heat(laplacian(undirected(np.array([[0, 1]]), 3)), -1.0, 10).toarray()
    assert transform[2] == pytest.approx([0, 0, np.exp(-1)])


def test_the_network_and_its_gradient_are_the_dense_formula():
    experiment = load_experiment("gwnn", [SMALL, "model.weight_decay=0"])
    module, graph = new_module(experiment).eval(), examples_of(experiment).items[0][0]
    matrix = laplacian(graph.adjacency).toarray()
    kept = (np.where(full >= 1e-4, full, 0) for full in (expm(matrix), expm(-matrix)))
    there, back = (torch.tensor(m / m.sum(1, keepdims=True)).float() for m in kept)
    h = torch.tensor(graph.features.toarray()).float()
    for layer in (module.first, module.second):
        layer.filter.data = torch.linspace(0.5, 2, 400)[:, None]
        dense = there @ layer.filter[:, 0].diag() @ back @ h @ layer.weight
        h = dense.relu()
    ours, weights = module.scores(graph), [*module.parameters()]
    torch.testing.assert_close(ours, dense)
    torch.testing.assert_close(
        *(torch.autograd.grad(z.sin().sum(), weights) for z in (ours, dense))
    )


def test_one_client_is_a_plain_loop_that_decays_only_w(run):
    changes = SMALL | {"rounds": 6}
    experiment = load_experiment("gwnn", [changes, "model.weight_decay=0"])
    module = new_module(experiment)
    layers = module.first, module.second
    groups = [
        {"params": [layer.weight for layer in layers], "weight_decay": 5e-4},
        {"params": [layer.filter for layer in layers]},
    ]
    plain_loop(experiment, module, torch.optim.Adam(groups, lr=0.01), F.cross_entropy)
    assert_same_weights(run("gwnn", changes), module)


def test_the_edges_help_on_a_block_model(run):
    wavelet, mlp = (
        run("gwnn", SMALL, "rounds=40", f"model.basis={basis}").metrics["test_accuracy"]
        for basis in ("wavelet", "none")
    )
    assert wavelet > mlp + 0.2


def test_filters_stay_with_their_clients_and_dropped_edges_are_told(run, messages):
    results = run("gwnn", SMALL, "rounds=2", "clients.count=4")
    assert "first.weight" in repr(messages) and "first.filter" not in repr(messages)
    filters = [state["model"]["first.filter"] for state in client_states(results).values()]
    assert len(filters) == 4 and not torch.equal(*filters[:2])
    owners = examples_of(load_experiment("gwnn", [SMALL, "clients.count=4"])).owners
    graph = nx.Graph(block_model(4, fedlab.core.generator(0, "graph")).edges.tolist())
    crossing = sum(owners[a] != owners[b] for a, b in graph.edges)
    assert any(note.startswith(f"Dropped {crossing} of") for note in results.summary["notes"])


@pytest.mark.parametrize("strategy", ["fedavg", *STRATEGIES])
def test_four_clients_resume_to_the_same_bits(run, strategy):
    changes = SMALL | {"clients.count": 4, "clients.partition": "iid", "strategy.name": strategy}
    whole = run("gwnn", changes, "rounds=3")
    resumed = fedlab.resume(run("gwnn", changes, "rounds=2").folder, "rounds=3", quiet=True)
    assert model_bytes(resumed) == model_bytes(whole) and resumed.metrics == whole.metrics


def test_cora_is_read_as_torch_geometric_reads_it():
    from torch_geometric.io import read_planetoid_data

    ours = read_planetoid(shared("data/planetoid"))
    reference = read_planetoid_data(str(shared("data/planetoid/Cora/raw")), "cora")
    assert (ours.features.toarray() == reference.x.numpy()).all()
    assert (ours.classes == reference.y.numpy()).all()
    assert (
        undirected(ours.edges, 2708) != undirected(reference.edge_index.T.numpy(), 2708)
    ).nnz == 0
    for part, mask in (("train", "train_mask"), ("validation", "val_mask"), ("test", "test_mask")):
        assert ((ours.parts == part) == reference[mask].numpy()).all()


def test_cora_has_the_papers_size_and_density():
    experiment = load_experiment("gwnn", [{"data.path": str(shared("data/planetoid"))}])
    assert sum(p.numel() for p in new_module(experiment).parameters()) == 28_456
    back = experiment.model.transforms(examples_of(experiment).items[0][0].adjacency)[1]
    assert back.nnz / 2708**2 == pytest.approx(0.028, abs=5e-4)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("ind.cora.tx", pickle.dumps(print), r"builtins\.print, which is no array"),
        ("ind.cora.ally", b"<html>", "is no Planetoid file"),
        ("ind.cora.test.index", b"1708\n", "do not fit together"),
    ],
)
def test_a_file_that_is_not_what_it_should_be_is_explained(tmp_path, name, content, message):
    for file in shared("data/planetoid/Cora/raw").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_planetoid(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clients.count": 2, "model.local_filters": False}, "belongs to one node"),
        ({"clients.count": 200}, "communities"),
        ({"data.max_nodes": 10}, "at least 400"),
    ],
)
def test_what_cannot_work_is_refused(run, changes, message):
    with pytest.raises(InputError, match=message):
        run("gwnn", SMALL, changes)
