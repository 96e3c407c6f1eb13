"""The page of limits is true, and what is past a limit is refused at once."""

import importlib
import re
import resource

import pytest
import torch
from kit import ROOT, SMALL
from torch import nn

import fedlab
from fedlab.core import model_size
from fedlab.protocol.config import load_experiment

PAGE = (ROOT / "docs/limits.md").read_text("utf-8")


def test_each_number_on_the_page_is_that_of_its_constant():
    rows = re.findall(r"\| ([\d,⁰¹²³⁴-⁹]+) \| `([\w.]+)\.(\w+)` \|", PAGE)
    assert len(rows) == PAGE.count("MAX_")
    for text, module, name in rows:
        exponent = text[1:].translate(str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹", "0123456789"))
        stated = int(text.replace(",", "")) if text.isascii() else 2 ** int(exponent)
        assert stated == getattr(importlib.import_module(f"fedlab.{module}"), name), name


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rounds=1000000001", "limit is 1,000,000,000"),
        ("train.steps=1000000000", "train.steps should be less"),
        ("train.epochs=1000000000", "train.epochs should be less"),
        ({"train.batch_size": 10**5000}, "too large"),
        ("train.options=" + "[" * 5000 + "]" * 5000, "too deeply"),
        ("a." * 5000 + "a=1", "too deeply"),
        ({"train.options": nested(40, lambda inner: {"a": inner})}, "too deeply"),
        ({"model.hidden": nested(40, lambda inner: [inner])}, "too deeply"),
        ({"train.options": {None: 1}}, "text or a number"),
        ("model.name=" + "m" * 100_000, "limit is 65,536"),
        ("model.name=" + "m" * 300 + ":M", "over 255 bytes"),
        ("data.path=" + "d" * 300, "over 255 bytes"),
        ("data.path=" + "d/" * 3000, "over 3,800 bytes"),
        ("data.path=a\0b", "cannot be used"),
    ],
    ids=lambda value: value[:20].replace("\0", "") if isinstance(value, str) else "dict",
)
def test_a_setting_past_a_limit_is_refused_in_a_short_message(override, message):
    with pytest.raises(fedlab.InputError, match=message) as raised:
        load_experiment("supervised", [override])
    assert len(str(raised.value)) < 1000


@pytest.mark.parametrize("text", ["a." * 200_000 + "a = 1", "a = " + "[" * 40 + "]" * 40], ids=len)
def test_a_file_that_nests_too_deeply_is_refused(tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    with pytest.raises(fedlab.InputError, match="too deeply"):
        load_experiment(tmp_path / "deep.toml")


def test_a_name_that_no_file_can_have_is_refused_by_every_call():
    for call in (fedlab.run, fedlab.resume, fedlab.load, fedlab.load_study, fedlab.load_policy):
        with pytest.raises(fedlab.InputError, match="over 255 bytes"):
            call("é" * 128)


def deep_and_wide(in_features, num_classes):
    return nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(1000)))


@pytest.mark.parametrize(
    "model",
    [
        {"name": "mlp", "hidden": [65536, 65536]},
        {"name": "cnn", "kernel": 100_001},
        {"name": "resnet", "width": 65536},
        {"name": "lstm", "width": 65536},
        {"name": deep_and_wide},
    ],
    ids=["mlp", "cnn", "resnet", "lstm", "own"],
)
def test_a_huge_model_is_refused_without_being_made(run, model):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(fedlab.InputError, match=r"model: it has over [\d,]+ weights"):
        run({"data.name": "digits", "model": model})
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 19  # in KiB


def test_a_model_that_is_measured_first_gets_the_same_weights(run, monkeypatch):
    direct = run(SMALL).state_dict()
    monkeypatch.setattr(model_size, "_SMALL", 10)
    torch.testing.assert_close(run(SMALL).state_dict(), direct, rtol=0, atol=0)


def test_more_rows_in_a_round_than_can_be_planned_are_refused(run):
    with pytest.raises(fedlab.InputError, match=r"train\.epochs: a client would visit"):
        run("supervised", "clients.count=1", "train.epochs=1000000")
