import numpy as np
import pytest
from tables import agree, opened, rows_of, write

from fedlab import InputError
from fedlab.core import Node
from fedlab.data.spelling import places_among
from fedlab.protocol.config import load_experiment


def labelled(path, words):
    return write(path, "x,y", *(f'{row},"{word}"' for row, word in enumerate(words.split())))


@pytest.mark.parametrize(
    ("words", "classes"),
    [
        ("2 2.0 2 2.00 3.0", {"2": 4, "3.0": 1}),
        ("250.1 250.10 038.9 250.10", {"038.9": 1, "250.1": 1, "250.10": 2}),
        ("250.0 250.00 401.9", {"250.0": 1, "250.00": 1, "401.9": 1}),
        ("2 2.0 2 other other", {"2": 3, "other": 2}),
        ("007 7 7.0 7", {"007": 1, "7": 3}),
        ("2 1 2", {"1": 1, "2": 2}),
        ("yes Y yes N no N", {"N": 3, "yes": 3}),
        ("yes Y yes no N no unknown", {"no": 3, "unknown": 1, "yes": 3}),
        ("f n t", {"f": 1, "n": 1, "t": 1}),
        ("-1 0 1", {"-1": 1, "0": 1, "1": 1}),
        ("no negative positive", {"negative": 1, "no": 1, "positive": 1}),
    ],
)
def test_the_classes_of_one_file(tmp_path, words, classes):
    path = labelled(tmp_path / "a.csv", words)
    data, schema = opened({"path": path, "task": "classification", "test_fraction": 0.0})
    assert list(zip(schema.outputs, schema.class_counts, strict=True)) == list(classes.items())
    assert rows_of(data.train([0]))[1].bincount().tolist() == list(classes.values())


@pytest.mark.parametrize(
    ("first", "second", "classes"),
    [
        ("no yes no yes", "N Y", ["no", "yes"]),
        ("0 1", "False True False True", ["False", "True"]),
        ("CAT DOG", "cat dog cat dog", ["cat", "dog"]),
        ("01 02 01 02", "1.0 2.0", ["01", "02"]),
        ("1.5 2.5 1.5 2.5", "1.50 2.50", ["1.5", "2.5"]),
    ],
)
def test_sites_and_their_folder_agree_on_the_most_common_spelling(tmp_path, first, second, classes):
    paths = labelled(tmp_path / "a.csv", first), labelled(tmp_path / "b.csv", second)
    settings = {"path": tmp_path, "task": "classification", "test_fraction": 0.0}
    data, schema = opened(settings, {"count": 2}, node=(node := Node({}, True)))
    assert (schema.outputs, schema.class_counts) == (classes, [3, 3])
    assert rows_of(data.train([0, 1]))[1].tolist() == [0, 1] * 3
    assert any("count as one" in note for note in node.notes)
    experiment, censuses = load_experiment({"data": settings}), []
    for client, path in enumerate(paths):
        site = Node({"partition-id": client, "data": str(path)}, False)
        censuses.append(
            experiment.data.open(experiment.clients, 0, site).census(range(client, 2, 2))
        )
    assert agree(censuses).outputs == classes
    assert not any("extremes" in census["inputs"] for census in censuses)


@pytest.mark.parametrize(
    ("own", "agreed", "places"),
    [
        (["2.0", "3,0", "04", "5"], ["2", "3", "4"], [0, 1, 2, -1]),
        (["250.10", "250.1", "250.100"], ["250.1", "250.10"], [1, 0, -1]),
        (["TRUE", "0"], ["no", "yes"], [1, 0]),
        (["M", "F"], ["no", "yes"], [-1, -1]),
        (["-1", "1,000"], ["0", "1"], [-1, -1]),
    ],
)
def test_new_spellings_find_their_category(own, agreed, places):
    assert places_among(own, agreed) == places


def test_a_client_is_one_however_its_number_is_spelt(tmp_path):
    path = write(tmp_path / "a.csv", "site,x,y", "1,1,p", "1.0,2,q", "1,3,q", "2,4,p")
    assert opened({"path": path}, {"column": "site"})[1].client_names == ["1", "2"]


def test_of_1_and_2_the_second_is_positive_unless_chosen(run, tmp_path):
    experiment = {"rounds": 1, "data": {"path": str(labelled(tmp_path / "a.csv", "1 2 " * 30))}}
    for more, positive in (([], "2"), (["task.positive=2"], "2"), (["task.positive=1"], "1")):
        notes = run(experiment, *more).summary["notes"]
        assert any(f"concern the class '{positive}'" in note for note in notes)


def test_serial_dates_at_one_site_are_refused(tmp_path):
    write(tmp_path / "a.csv", "day,y", "2024-01-01,p", "2024-01-02,q")
    write(tmp_path / "b.csv", "day,y", "45292,p", "45293,q")
    with pytest.raises(InputError, match=r"holds dates in .*a.csv, but numbers in .*b.csv"):
        opened({"path": tmp_path}, {"count": 2})


@pytest.mark.parametrize("width", [2, 40])
def test_sparse_features_are_scaled_and_bits_are_not(tmp_path, width):
    rng = np.random.default_rng(0)
    x = np.zeros((200, width))
    x[np.arange(200), np.arange(200) % width] = rng.integers(50, 150, 200)
    mean_square = (x**2).sum(0) / (x != 0).sum(0)
    scaled = (x - x.mean(0)) / x.std(0) if width == 2 else x / np.sqrt(mean_square)
    for values, expected in ((x, scaled), (x > 0, x > 0)):
        rows = (f"{i % 2} {i % width + 1}:{row.max():g}" for i, row in enumerate(values * 1.0))
        data, _ = opened({"path": write(tmp_path / "a.svm", *rows), "test_fraction": 0.0})
        np.testing.assert_allclose(rows_of(data.train([0]))[0], expected, atol=1e-5)
