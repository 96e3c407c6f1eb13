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
