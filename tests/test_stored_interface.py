"""A program written against a release keeps working: nothing that it could name has gone."""

import json

import pytest
from interface import described, keys, public_interface, resolved
from kit import ROOT

STORED = sorted((ROOT / "tests/runs").glob("release-*/interface.json"))


@pytest.fixture(scope="module")
def today():
    return public_interface()


@pytest.fixture(params=STORED, ids=lambda path: path.parent.name)
def released(request):
    return json.loads(request.param.read_text())


def accepts(now, before):
    """Whether every call that fitted the arguments `before` still means the same."""
    now, before = (text.split(", ") if text else [] for text in (now, before))
    added = now[len(before) :]
    return now[: len(before)] == before and all("=" in word or "*" in word for word in added)


def test_the_comparison_of_arguments():
    assert accepts("a, b=1, c=None", "a, b=1") and accepts("*rest", "")
    assert not accepts("b, a", "a, b")
    assert not accepts("a, b=2", "a, b=1")
    assert not accepts("a, b", "a")


def test_public_names_keep_their_members_and_arguments(released, today):
    assert released["names"].keys() <= today["names"].keys()
    broken = []
    for name, members in released["names"].items():
        now = described(resolved(name))
        for member, before in members.items():
            if member not in now or not accepts(now[member], before):
                broken.append(f"{name} {member}({before})")
    assert not broken


def test_commands_keep_their_flags(released, today):
    for command, flags in released["commands"].items():
        assert set(flags) <= set(today["commands"][command]), command


@pytest.mark.parametrize("section", ["plugins", "kits"])
def test_names_keep_their_keys_and_defaults(released, today, section):
    for name, settings in released[section].items():
        assert settings.items() <= today[section][name].items(), name


def test_parts_that_were_named_by_module_are_still_there(released):
    for reference, settings in released["references"].items():
        assert settings.items() <= keys(resolved(reference)).items(), reference


def test_built_in_experiments_keep_their_names(released, today):
    assert set(released["experiments"]) <= set(today["experiments"])
