"""A column of sentences is not taken for categories without a word about data.text."""

import pytest

from fedlab.core import InputError, Node
from tests.support.tables import opened, write

HINT = "set data.text=text, model.name=hf"


def messages(path, distinct, rows, text="please call me back at {}", with_number=False):
    body = [
        f"{n % 7}," * with_number + f"{'ab'[n % 2]},{text.format(n % distinct)}"
        for n in range(rows)
    ]
    return {"path": str(write(path / "a.csv", "hour," * with_number + "type,text", *body))}


def notes_of(data):
    opened(data, node=(node := Node({}, True)))
    return " ".join(node.notes)


@pytest.mark.parametrize(("distinct", "rows"), [(100, 100), (300, 1500), (70, 100), (15, 15)])
@pytest.mark.parametrize("text", ["please call me back at {}", "请稍后给我回个电话{}"])
def test_text_alone_is_refused(tmp_path, distinct, rows, text):
    with pytest.raises(InputError, match=f"only free text to predict from, in 'text'.*{HINT}"):
        opened(messages(tmp_path, distinct, rows, text) | {"label": "type"})


def test_short_texts_that_all_differ_get_the_hint_too(tmp_path):
    with pytest.raises(InputError, match=f"no column left to predict from.*'text'.*{HINT}"):
        opened(messages(tmp_path, 100, 100, "hello x{}") | {"label": "type"})


@pytest.mark.parametrize(
    ("distinct", "rows", "note"),
    [
        (100, 100, "differs in nearly every row"),
        (300, 1500, "keeps at most"),
        (70, 100, "a category"),
    ],
)
def test_beside_other_inputs_it_gets_a_note(tmp_path, distinct, rows, note):
    notes = notes_of(messages(tmp_path, distinct, rows, with_number=True) | {"label": "type"})
    assert note in notes and notes.count(HINT) == 1


def test_text_that_is_taken_for_the_label_gets_the_hint(tmp_path):
    with pytest.raises(InputError, match=f"label 'text' .* 90 values in 100 rows.*{HINT}"):
        opened(messages(tmp_path, 90, 100))
    assert HINT in notes_of(messages(tmp_path, 300, 1500))
    assert HINT not in notes_of(messages(tmp_path, 90, 100) | {"task": "classification"})


def test_categories_with_long_names_stay_categories(tmp_path):
    assert HINT not in notes_of(messages(tmp_path, 30, 300) | {"label": "type"})
    assert HINT not in notes_of(messages(tmp_path, 30, 300))
    many = messages(tmp_path, 300, 1500) | {"label": "type"}
    assert HINT not in notes_of(many | {"categorical": ["text"]})
    assert HINT not in notes_of(many | {"max_categories": 300})
