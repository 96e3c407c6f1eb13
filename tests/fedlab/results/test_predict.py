import io

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, root_mean_squared_error
from typer.testing import CliRunner

import fedlab
from fedlab.cli import app


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """train.csv and test.csv. `kind` follows the size at one site, and opposes it at the other."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "site": rng.choice(["north", "south"], 500, p=[0.7, 0.3]),
            "size": rng.normal(100, 20, 500).round(2),
            "colour": rng.choice(["red", "green", "blue"], 500),
        }
    )
    frame["kind"] = np.where((frame["size"] > 100) == (frame.site == "north"), "=big", "small")
    frame["price"] = (1000 * frame["size"] + rng.normal(0, 5000, 500)).round(2)
    frame[:400].to_csv("train.csv", index=False)
    frame[400:].to_csv("test.csv", index=False)
    return frame[400:].reset_index(drop=True)


def experiment(label):
    data = {"path": "train.csv", "test_path": "test.csv", "label": label}
    return {"rounds": 8, "data": data, "clients": {"column": "site"}}


def predict(*words):
    return CliRunner().invoke(app, ["predict", *map(str, words)], catch_exceptions=False)


def test_classes_score_as_in_the_run_without_labels_and_in_any_column_order(run, rows):
    results = run(experiment("kind"))
    rows[["price", "colour", "size"]].to_csv("new.csv", sep=";", decimal=",", index=False)
    found = fedlab.predict(results.folder, "new.csv")
    assert (found.prediction == rows.kind).mean() == pytest.approx(results.metrics["test_accuracy"])
    loss = log_loss(rows.kind, found[["p(=big)", "p(small)"]])
    assert loss == pytest.approx(results.metrics["test_loss"], abs=1e-5)
    printed = pd.read_csv(io.StringIO(predict(results.folder, "new.csv").stdout))
    assert set(printed.prediction) == {"'=big", "small"}
    np.testing.assert_allclose(printed["p(small)"], found["p(small)"], rtol=1e-6)


def test_a_single_row_is_encoded_as_the_training_rows_were(run, rows):
    results = run(experiment("kind"))
    rows[7:8].to_csv("one.csv", index=False)
    one, everything = (fedlab.predict(results.folder, name) for name in ("one.csv", "test.csv"))
    assert one["p(small)"][0] == pytest.approx(everything["p(small)"][7], abs=1e-6)


def test_a_data_frame_keeps_its_index_and_an_id_its_text(run, rows):
    folder, some = run(experiment("price")).folder, rows[5:8].assign(id=["007", "1e3", "NA"])
    some.to_csv("some.csv", index=False)
    from_file = fedlab.predict(folder, "some.csv", keep=["id", "price"])
    assert list(from_file) == ["id", "price (given)", "price"] and [*from_file.id] == [*some.id]
    expected = from_file.price.set_axis([5, 6, 7])
    pd.testing.assert_series_equal(fedlab.predict(folder, some).price, expected)


def test_numbers_come_back_in_the_units_of_the_file(run, rows):
    results = run(experiment("price"))
    assert predict(results.folder, "test.csv", "--out", "prices.csv").exit_code == 0
    error = root_mean_squared_error(rows.price, pd.read_csv("prices.csv").price)
    assert error == pytest.approx(results.metrics["test_rmse"], rel=1e-4) and error < 10_000


def test_a_client_predicts_with_its_personal_model(run, rows):
    results = run(experiment("kind"), "strategy.name=local")
    for client in results.clients:
        right = (
            fedlab.predict(results.folder, "test.csv", client=client["name"]).prediction
            == rows.kind
        )
        assert right[rows.site == client["name"]].mean() == pytest.approx(client["test_accuracy"])
    assert "--client north" in predict(results.folder, "test.csv").stderr
    assert "Did you mean 'south'" in predict(results.folder, "test.csv", "--client", "soth").stderr


def test_bad_input_is_refused(run, rows):
    folder = run(experiment("kind"), "rounds=1").folder
    rows.drop(columns="colour").to_csv("short.csv", index=False)
    for words, message in [
        ([folder, "short.csv"], "colour"),
        ([folder, "missing.csv"], "does not exist"),
        ([folder, "test.csv", "--out", "train.csv"], "already exists"),
        ([".", "test.csv"], "not a run folder"),
        ([run("bandit", "rounds=1").folder, "test.csv"], "load_policy"),
    ]:
        result = predict(*words)
        assert result.exit_code == 2 and message in result.stderr


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    """A run on day-first dates and decimal commas."""
    folder, rng = tmp_path_factory.mktemp("dated"), np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "firm": rng.choice(["Total", "Shell", "Eni"], 200),
            "day": pd.date_range("2024-01-01", periods=200).strftime("%d/%m/%Y"),
            "price": rng.uniform(1000, 2000, 200).round(2),
            "ward": rng.integers(1, 4, 200),
            "y": ["no"] * 100 + ["yes"] * 100,
        }
    )
    frame.to_csv(folder / "a.csv", sep=";", decimal=",", index=False)
    data = {"path": str(folder / "a.csv"), "categorical": "ward"}
    return fedlab.run({"rounds": 2, "data": data}, out=folder / "run", quiet=True).folder


def predicted(folder, path, *rows):
    path.write_text("\n".join(["firm;day;price;ward", *rows]) + "\n")
    result = predict(folder, path, "--keep", "firm")
    assert result.exit_code == 0, result.stderr
    return result.stdout.splitlines()[1:], result.stderr


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("Eni;03/04/2024;1234;2", ""),
        ("Eni;2024-04-03;1234;2.0", ""),
        ("Eni;2024-04-03;1.234;2", "decimal mark of training"),
        ("Eni;45385;1234;2", "serial dates"),
    ],
)
def test_a_row_is_read_as_training_wrote_it(dated, tmp_path, row, said):
    expected, quiet = predicted(dated, tmp_path / "a.csv", "Eni;2024-04-03;1234;2")
    found, warned = predicted(dated, tmp_path / "a.csv", row)
    assert found == expected and said in warned and bool(warned) == bool(said) and not quiet


def test_each_row_gets_a_line(dated, tmp_path):
    rows = "Shell;2024-04-03;1200;1", ";;;", "Eni;2024-04-03;1300;1", "Total;;2500;2"
    found, warned = predicted(dated, tmp_path / "a.csv", *rows)
    assert [line.partition(",")[0] for line in found] == ["Shell", "", "Eni", "Total"]
    assert "missing in line 3" in warned and "line 5, which may hold totals" in warned


def test_unknown_categories_and_far_values_are_named_by_column(dated, tmp_path):
    new = pd.DataFrame(
        {"firm": ["BP", "Eni"], "day": "2024-04-03", "price": [1500, 9e3], "ward": 1}
    )
    new.to_excel(tmp_path / "new.xlsx", index=False)
    for rows in (new, tmp_path / "new.xlsx"):
        with pytest.warns(UserWarning) as caught:
            assert len(fedlab.predict(dated, rows)) == 2
        firm, price = (str(warning.message) for warning in caught)
        assert "'firm'" in firm and "1 of 2 rows: 'BP'" in firm
        assert "'price'" in price and "1 of 2 rows, such as 9000" in price


@pytest.mark.parametrize("layout", ["folder", "stranger", "no column"])
def test_a_central_test_set_counts_for_no_client(run, rows, tmp_path, layout):
    settings, train = experiment("kind"), pd.read_csv("train.csv")
    test = rows.assign(site="west") if layout == "stranger" else rows.drop(columns="site")
    test.to_csv("test.csv", index=False)
    if layout == "folder":
        (tmp_path / "sites").mkdir()
        for name, own in train.groupby("site"):
            own.drop(columns="site").to_csv(f"sites/{name}.csv", index=False)
        settings = {"rounds": 2, "data": settings["data"] | {"path": "sites"}}
    results = run(settings)
    found = fedlab.predict(results.folder, "test.csv")
    loss = log_loss(rows.kind, found[["p(=big)", "p(small)"]])
    assert loss == pytest.approx(results.metrics["test_loss"], abs=1e-5)
    assert not results.clients and not [name for name in results.metrics if "client_mean" in name]
