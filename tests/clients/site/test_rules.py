"""The rules of site.toml on columns, people and small counts."""

import numpy as np
import pandas as pd
import pytest
from sites import NAMES, Sites

from fedlab.clients.site.gate import told_error
from fedlab.core import DataSource, InputError, Node, Partitioner, Schema, SiteRule, headcount
from fedlab.data.splits import TEST, TRAIN, VALIDATION
from fedlab.deploy.kits import SiteKit
from fedlab.protocol.disclosure import Disclosure


@pytest.fixture
def frame():
    """50 people with four visits each."""
    rng, person = np.random.default_rng(0), np.arange(200) // 4
    return pd.DataFrame(
        {
            "Patient ID": [f"P{number:03}" for number in person],
            "row": np.arange(200),
            "household": person // 2,
            "day": rng.integers(1000, size=200),
            "ward": rng.choice(["a", "b"], 200).astype(object),
            "flag": np.zeros(200),
            "y": rng.choice(["yes", "no"], 200).astype(object),
        }
    )


@pytest.fixture
def opened(tmp_path):
    """A site's data under these lines of a new site.toml, and these settings of a run."""

    def open_site(frame, rules="", version="version = 2", **settings):
        path = tmp_path / "own.csv"
        frame.to_csv(path, index=False)
        (tmp_path / "site.toml").write_text(f'name = "a"\nserver = "b"\n{version}\n{rules}')
        node = Node(SiteKit(tmp_path).node_config(path) | {"partition-id": 0}, simulated=False)
        source = DataSource.model_validate({"path": "x.csv", "label": "y"} | settings)
        return source.open(Partitioner.model_validate({"count": 1}), 0, node)

    return open_site


def told(data, name):
    """What the census says of an input: its levels' counts, or its count, mean and squares."""
    inputs = data.census(range(1))["inputs"]
    at = inputs["names"].index(name)
    return inputs["text"][at]["counts"] if at in inputs["text"] else [*inputs["moments"][:, at]]


def names(data):
    return data.census(range(1))["inputs"]["names"]


def test_headcount_counts_each_person_once_in_a_group():
    groups, people = np.array([0, 0, 0, 2, np.nan, -1, 2]), np.array([7, 7, 8, 7, 9, 9, 7])
    assert headcount(groups, 4, people).tolist() == [2, 0, 1, 0]
    assert headcount(groups, 4, None).tolist() == [3, 0, 2, 0]


def test_columns_and_never_remove_columns_in_any_spelling(opened, frame):
    assert names(opened(frame, 'columns = ["WARD", "day", "y"]')) == ["day", "ward"]
    assert names(opened(frame, 'never = ["patient_id", "Row", "day", "flag"]')) == [
        "household",
        "ward",
    ]


@pytest.mark.parametrize(
    "settings",
    [{"label": "day"}, {"group_column": "day"}, {"date_column": "day"}, {"where": "day > 3"}],
)
@pytest.mark.parametrize("rule", ['never = ["day"]', 'columns = ["ward", "y"]', 'person = "day"'])
def test_no_setting_reaches_a_forbidden_column(opened, frame, rule, settings):
    if "person" in rule and "group_column" in settings:  # the site keeps them together itself
        assert "day" not in names(opened(frame, rule, **settings))
        return
    with pytest.raises(InputError, match="no column 'day'"):
        opened(frame, rule, **settings)


@pytest.mark.parametrize("rule", ['never = ["mrn"]', 'person = "mrn"', 'columns = ["y", "mrn"]'])
def test_a_rule_on_a_column_that_the_data_lacks_is_refused(opened, frame, rule):
    with pytest.raises(SiteRule, match="names the column 'mrn', which its data lacks"):
        opened(frame, rule)


def test_a_column_with_many_levels_leaves_only_if_it_is_listed(opened, frame):
    frame["code"] = [f"c{number % 31}" for number in range(200)]
    assert "code" not in names(opened(frame, test_fraction=0))
    assert len(told(opened(frame, "max_levels = 31", test_fraction=0), "code")) == 31
    assert len(told(opened(frame, 'columns = ["code", "y"]', test_fraction=0), "code")) == 31
    assert "code" not in names(opened(frame, where="row < 20"))  # a filter makes them no fewer


def test_a_bad_cell_in_a_column_that_is_not_listed_is_no_error(opened, frame):
    frame["lab"] = [*range(199), "see note"]
    rules = 'columns = ["ward", "days", "y"]\nperson = "patient id"\n[rename]\nday = "days"'
    assert names(opened(frame, rules)) == ["days", "ward"]
    with pytest.raises(InputError, match="'lab' holds 'see note'"):
        opened(frame, 'columns = ["lab", "ward", "y"]')
    assert names(opened(frame, 'columns = ["lab", "ward", "y"]', ignore="lab")) == ["ward"]


def test_the_few_patients_of_a_small_site_are_not_named(opened, frame):
    frame["Patient ID"] = [f"P{number // 20}" for number in range(200)]
    assert "Patient ID" not in names(opened(frame))
    assert len(told(opened(frame, 'columns = ["patient id", "y"]'), "Patient ID")) == 10
    frame = frame.rename(columns={"Patient ID": "patient type"})
    assert len(told(opened(frame), "patient type")) == 10


@pytest.mark.parametrize(
    ("name", "values", "is_refused"),
    [
        ("case", 777_000_000 + np.arange(200), True),
        ("case", 777_000_000 + np.arange(200) // 20, True),
        ("case", [f"H-{123_456 + number // 20}" for number in range(200)], True),
        ("MRN", np.arange(200) // 20, True),
        ("price", 100_000 + 500 * np.arange(200), False),
        ("Name", [f"Iris-{number % 3}" for number in range(200)], False),
    ],
)
def test_a_guessed_label_is_refused_by_its_name_or_its_form(
    opened, frame, name, values, is_refused
):
    frame[name] = values
    if is_refused:
        with pytest.raises(SiteRule, match="looks like an identifier"):
            opened(frame, label=None)
    else:
        assert opened(frame, label=None).tables[TRAIN].labels == [name]


def test_thresholds_count_people(opened, frame):
    frame.loc[:15, "ward"] = "rare"
    assert told(opened(frame, test_fraction=0), "ward")["rare"] == 16
    assert "rare" not in told(opened(frame, 'person = "patient id"', test_fraction=0), "ward")
    few = opened(frame[:60], 'person = "patient id"')  # it holds out the 12 rows of 3 people
    assert not few.testers(range(1)) and opened(frame[:60]).testers(range(1))
    with pytest.raises(SiteRule, match="fewer training rows"):
        opened(frame[:16], 'person = "patient id"')


@pytest.mark.parametrize("split", [{}, {"group_column": "household"}, {"date_column": "day"}])
def test_a_persons_rows_stay_in_one_split(opened, frame, split):
    frame.loc[::4, "Patient ID"] = frame["Patient ID"][::4].str.lower()
    frame.loc[7, "household"] = 20  # a move, which ties two households
    data = opened(frame, 'person = "patient id"', validation_fraction=0.2, **split)
    parts = [frame.iloc[data.tables[p].column("row")[1]] for p in (TRAIN, VALIDATION, TEST)]
    assert sum(map(len, parts)) == 200 and min(map(len, parts)) >= 24
    assert sum(part["Patient ID"].str.upper().nunique() for part in parts) == 50
    if "group_column" in split:
        assert sum(part["household"].nunique() for part in parts) == 25
    if "date_column" in split:
        assert parts[0]["day"].max() < parts[2].groupby(parts[2].index // 4)["day"].max().min()


def test_the_count_of_all_rows_gives_no_small_count_back(opened, frame):
    frame["ward"], frame["day"] = "no", frame["day"].astype(float)
    frame.loc[:2, ["ward", "flag", "day"]] = "yes", 1, np.nan
    data = opened(frame, test_fraction=0)
    assert told(data, "ward") == {"no": 200} and told(data, "flag") == [200, 0, 0]
    assert told(data, "day")[:2] == [200, pytest.approx(frame["day"].mean())]
    frame.loc[:4, ["ward", "flag"]] = "yes", 1
    data = opened(frame, test_fraction=0)
    assert told(data, "ward") == {"no": 195, "yes": 5}
    assert told(data, "flag")[1] == pytest.approx(5 / 200)


def test_a_rare_yes_is_a_class_without_a_count(opened, frame):
    frame["y"] = ["yes"] * 3 + ["no"] * 197
    labels = opened(frame, test_fraction=0).census(range(1))["labels"]
    assert labels["text"][0]["counts"] == {"no": 200, "yes": 0}


def test_a_run_without_scaling_gets_no_variance(opened, frame):
    data = opened(frame, label="day", standardize=False)
    assert told(data, "row")[1] > 0 and told(data, "row")[2] == 0
    assert not data.census(range(1))["labels"]["moments"].any()


def test_max_epsilon_implies_a_threshold(opened, frame):
    frame.loc[:2, "ward"] = "rare"
    assert "rare" in told(opened(frame, "min_count = 1", test_fraction=0), "ward")
    limited = opened(frame, "min_count = 1\nmax_epsilon = 3.0", test_fraction=0)
    assert "rare" not in told(limited, "ward")


@pytest.mark.parametrize("version", ["", "version = 2"])
def test_a_guessed_label_that_looks_like_an_identifier_never_leaves(opened, frame, version):
    frame = frame[["ward", "y", "Patient ID"]]
    rules = 'min_count = 1\ncolumns = ["ward", "y", "patient id"]'
    with pytest.raises(SiteRule, match=r"guessed .* 'Patient ID', which looks like an identifier"):
        opened(frame, rules, version, label=None)
    assert opened(frame, rules, version, label="Patient ID").tables[TRAIN].labels


def test_a_kit_of_release_1_keeps_its_own_rules(opened, frame):
    frame.loc[:2, "ward"] = "rare"
    data = opened(frame, "max_epsilon = 3.0", version="", test_fraction=0)
    assert told(data, "ward")["rare"] == 3 and len(told(data, "Patient ID")) == 50


def test_a_condition_that_nobody_meets_is_refused_like_one_that_few_meet(opened, frame):
    refusals = []
    for condition in ("row == 3", "row == 999"):
        with pytest.raises(SiteRule) as error:
            opened(frame, where=condition)
        refusals.append(str(error.value))
    assert refusals[0] == refusals[1]


def test_an_error_leaves_with_only_the_words_of_the_source_code():
    def read(cell, line):
        raise InputError(f"line {line}: the cell '{cell}' is not a number. Correct it.")

    with pytest.raises(InputError) as error:
        read("Ann Smith", 17)
    text = told_error(error.value, Disclosure(min_count=5))
    assert text.startswith("…: the cell '…' is not a number. Correct it. (the site keeps")


def test_a_site_that_names_its_person_during_a_run_scores_no_rows_that_have_trained(sites, frame):
    def name_person(sites, name, request):
        sites.configure(name, person='"patient id"')
        return [sites.answer(name, request)]

    for name in NAMES:
        frame.to_csv(sites.data / f"{name}.csv", index=False)
    sites.faults["east", 2] = name_person
    data = {"path": str(sites.data), "label": "y", "ignore": "Patient ID"}
    scored = sites.run({"data": data, "rounds": 3}).summary["scored"]
    assert scored["counted"] == 2 and "person in its site.toml has" in scored["missing"]["east"]


def test_a_run_in_which_no_site_may_score_says_why(sites, tmp_path):
    kits = Sites(tmp_path / "new", as_written=True)
    data = {"path": str(kits.data), "label": "outcome", "test_fraction": 0.04}
    results = kits.run({"data": data, "rounds": 1})
    assert "test_accuracy" not in results.metrics
    assert sum("It sends no test scores" in note for note in results.summary["notes"]) == 3


def test_a_total_without_a_limit_is_refused_before_any_run(sites):
    sites.configure("east", epsilon_scope='"total"')
    with pytest.raises(InputError, match=r'site\.toml: epsilon_scope="total" needs max_epsilon'):
        _ = sites.kits["east"].settings


def test_a_site_with_rules_on_columns_refuses_a_run_that_reads_no_table(sites):
    sites.configure("east", never='["u"]')
    with pytest.raises(InputError, match=r"site 'east': .* this run does not read a table"):
        sites.run("gin", "clients.count=3", "rounds=1", "data.graphs=40")


def test_the_operator_hears_of_guesses_and_of_rows_left_out(sites, frame, tmp_path):
    kits = Sites(tmp_path / "new", as_written=True)
    frame.loc[:1, "y"] = "unsure"
    for name in NAMES:
        frame.to_csv(kits.data / f"{name}.csv", index=False)
    notes = " ".join(kits.run({"data.path": str(kits.data), "rounds": 1}).summary["notes"])
    assert "Predicting the last column, 'y'" in notes
    assert "Left out the column 'Patient ID': it has more levels" in notes
    assert "Some rows are left out: it holds a class that is too rare" in notes
    assert Schema.load(kits.out).outputs == ["no", "yes"]
