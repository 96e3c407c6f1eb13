from dataclasses import replace

import pandas as pd
import pytest
from kit import SMALL
from typer.testing import CliRunner

import fedlab
from fedlab.cli import app
from fedlab.protocol.tables import to_text
from fedlab.studies import comparison
from fedlab.studies.main_table import main_table

BY = {"rows": "strategy.name", "columns": "train.lr"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    grid = {"strategy.name": ["fedavg", "fedprox"], "strategy.mu": [1.0, 3.0]}
    grid["train.lr"] = [0.05, 0.2]
    out = tmp_path_factory.mktemp("sweep")
    return fedlab.sweep(SMALL, grid, seeds=2, out=out, jobs=1, quiet=True)


def by_pandas(study, metric, last=1):
    frame = study.frame().query(f"round > {3 - last}").fillna({"strategy.mu": 0})
    seeds = frame.groupby(["strategy.mu", "train.lr", "seed"])[metric].mean()
    return seeds.groupby(level=[0, 1]).mean().unstack()


@pytest.mark.parametrize("metric, scale, sign", [("test_accuracy", 100, 1), ("test_loss", 1, -1)])
def test_a_pivot_is_what_pandas_makes_and_keeps_a_third_key_apart(study, metric, scale, sign):
    table, expected = study.table(metric, last=2, **BY), scale * by_pandas(study, metric, last=2)
    assert [*table["strategy.name"]] == ["fedavg", "fedprox, mu=1.0", "fedprox, mu=3.0"]
    for lr, means in expected.items():
        assert [*table[f"lr={lr}"]] == pytest.approx([*means])
        assert [*table[f"lr={lr}_best"]] == [*((sign * means).max() - sign * means < 1e-9)]


def test_the_best_is_marked_in_every_format(study, monkeypatch):
    monkeypatch.setattr(comparison, "write_figures", lambda *_: None)
    words = [
        "report",
        str(study.folder),
        "--metric=test_loss",
        *(f"--{k}={v}" for k, v in BY.items()),
    ]
    printed, folder = CliRunner().invoke(app, words).stdout, study.folder / "report"
    losses = by_pandas(study, "test_loss")[0.2]
    best, worst = f"{losses.min():.4f}", f"{losses.max():.4f}"
    texts = {"*": printed, "**": (folder / "table.md").read_text()}
    texts[r"\textbf{"] = (folder / "table.tex").read_text()
    texts["<b>"] = (folder / "report.html").read_text()
    for mark, text in texts.items():
        assert mark + best in text and worst in text and mark + worst not in text
    assert to_text(main_table(study, **BY).cells, terminal=True).count("\x1b[1m") >= 2
    pd.testing.assert_frame_equal(pd.read_csv(folder / "table.csv"), study.table("test_loss", **BY))


def scripted(study, *curves):
    """The seeds of one variant, with these accuracies and 10 bytes each way in a round."""
    runs = []
    for seed, curve in enumerate(curves):
        history = [
            {"round": r, "test_accuracy": a, "epsilon": r, "bytes_up": 10 * r, "bytes_down": 10 * r}
            for r, a in enumerate(curve, 1)
        ]
        finals = {"test_accuracy": curve[-1], "epsilon": len(curve)}
        config = study.runs[0].config | {"seed": seed}
        runs.append(replace(study.runs[0], history=history, metrics=finals, config=config))
    return fedlab.Study(runs, study.folder)


def test_seeds_that_never_reach_a_target_are_shown_and_epsilon_is_not_averaged(study):
    found = scripted(study, [0.8, 0.1, 0.9], [0.1, 0.2, 0.85], [0.1, 0.2, 0.3])
    cells = main_table(found, target="test_accuracy=80%").cells
    assert cells[1][-2:] == ["2.0 ± 1.4 (1 of 3 never)", "40 ± 28 (1 of 3 never)"]
    assert main_table(found, target={"test_accuracy": 0.95}).cells[1][-2:] == ["never", "never"]
    row = found.table(last=3, target="test_accuracy=0.8").iloc[0]
    assert [row.rounds_to_target_seeds, row.epsilon] == [2, 3]
    assert row.test_accuracy == pytest.approx(3.55 / 9)


def test_a_name_cannot_pass_for_markup(study, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "write_figures", lambda *_: None)
    names = "<i>{}%", "=1+1"
    runs = [replace(study.runs[0], config=study.runs[0].config | {"x": name}) for name in names]
    page = fedlab.Study(runs, tmp_path).report(rows="x").read_text()
    assert "&lt;i&gt;" in page and "<i>" not in page
    assert r"\textgreater{}\{\}\% & \textbf{" in (tmp_path / "report" / "table.tex").read_text()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"rows": "strategy.nam"}, "Did you mean 'strategy.name'"),
        ({"columns": "seed"}, "mean over seeds"),
        ({"rows": "train.lr", "columns": "train.lr"}, "two settings"),
        ({"last": 0}, "at least 1"),
        ({"last": 4}, "only 3 rounds"),
        ({"target": "0.8"}, "METRIC=VALUE"),
        ({"target": "test_accuracy=nan"}, "METRIC=VALUE"),
        ({"target": "test_acuracy=0.8"}, "Did you mean"),
        ({"target": "test_accuracy=80"}, "Write 0.8 or 80%"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(study, tmp_path, options, message):
    with pytest.raises(fedlab.InputError, match=message):
        study.report(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
