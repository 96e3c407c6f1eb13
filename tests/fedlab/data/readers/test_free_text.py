"""Columns of free text come back as they were written, in every format."""

import csv
import json
import random

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedlab.core import Column, InputError, Table
from fedlab.data.formats import format_of
from fedlab.data.joining import join
from fedlab.data.readers.frames import from_frame
from fedlab.plugins import registry
from tests.support.tables import write

PIECES = [
    *("NA", "null", "?", "-", "nan", "007", "1,5", "1.234", "2024-01-02", "TRUE", "Total", "Sum"),
    *(
        "text",
        "label",
        "Yes",
        "yes.",
        "sep=;",
        "@data",
        "% 5",
        "{0 a}",
        "\\",
        "\\n",
        "é",
        "猫",
        "😀",
    ),
    *(",", ",,", ";", "|", "\t", '"', '""', "'", " ", "  ", "\n", "\n\n", "\r\n", "\u2028", "\x85"),
    *('"\n', '","', '"\t', "\nham,", "\nspam\t", "plain words"),
]


def awkward(rng, count):
    return ["".join(rng.choices(PIECES, k=rng.choice([0, 1, 1, 2, 3, 8]))) for _ in range(count)]


def read(path, *free_text, **options):
    return registry.find("reader", format_of(path, None))(path, free_text=free_text, **options)


def as_csv(path, names, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([names, *rows])


def as_jsonl(path, names, rows):
    objects = (dict(zip(names, row, strict=True)) for row in rows)
    write(path, *(json.dumps(own, ensure_ascii=False) for own in objects))


def as_xlsx(path, names, rows):
    book = openpyxl.Workbook()
    for row in (names, *rows):
        book.active.append([cell.replace("\r", "_x000D_") for cell in row])
    book.save(path)


def as_parquet(path, names, rows):
    table = pa.table(dict(zip(names, zip(*rows, strict=True), strict=True)))
    pq.write_table(table, path, row_group_size=7)


def as_arff(path, names, rows):
    escapes = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
    lines = (",".join(f"'{cell.translate(escapes)}'" for cell in row) for row in rows)
    write(path, "@relation r", *(f"@attribute {name} string" for name in names), "@data", *lines)


WRITERS = {
    "comma.csv": as_csv,
    "quoted.csv": lambda *table: as_csv(*table, quoting=csv.QUOTE_ALL, lineterminator="\n"),
    "semicolon.csv": lambda *table: as_csv(*table, delimiter=";"),
    "tabs.tsv": lambda *table: as_csv(*table, delimiter="\t"),
    "rows.jsonl": as_jsonl,
    "book.xlsx": as_xlsx,
    "rows.parquet": as_parquet,
    "rows.arff": as_arff,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    "names",
    [["label", "text"], ["text", "label"], ["text", "label", "reply"], ["text"]],
    ids="-".join,
)
def test_awkward_texts_come_back_exactly(tmp_path, name, names):
    for seed in range(2 if name == "book.xlsx" else 5):
        rng = random.Random(seed)
        columns = {own: [*awkward(rng, 80), "Total"] for own in names}
        if "label" in names:
            columns["label"] = rng.choices(["ham", "spam"], k=81)
        WRITERS[name](tmp_path / name, names, [*zip(*columns.values(), strict=True)])
        free = [own for own in names if own != "label"]
        # Without a label, a row whose text is empty holds nothing, and stays only if asked for.
        every_row = len(names) == 1 and name.endswith(("sv", "xlsx"))
        table = read(tmp_path / name, *free, **({"every_row": True} if every_row else {}))
        assert {own: table.texts(own) for own in names} == columns, seed


@pytest.mark.parametrize("name", ["comma.csv", "tabs.tsv", "rows.jsonl", "rows.arff"])
def test_a_cell_may_hold_a_whole_document(tmp_path, name):
    document, limit = (
        ('A line, with "quotes"; and' + " more" * 200 + "\t.\n\t\t") * 1000,
        csv.field_size_limit(),
    )
    WRITERS[name](tmp_path / name, ["Review_Text", "y"], [[document, "a"]] * 2)
    assert read(tmp_path / name, "review text").texts("review text") == [document] * 2
    assert csv.field_size_limit() == limit


def test_a_data_frame_keeps_its_texts():
    texts = awkward(random.Random(0), 200)
    frame = pd.DataFrame({"Text": [*texts, None, float("nan"), 7], "other": [{"a": 1}] * 203})
    like = Table(pd.DataFrame({"text": []}).to_numpy(), [Column("text", ())])
    table = from_frame(frame, like, None, False, free_text=["text"])
    assert table.texts("text") == [*texts, "", "", "7"]
    with pytest.raises(InputError, match=r"'other' of the data frame .* holds no text"):
        from_frame(frame[["other"]], like, None, False, free_text=["other"])


STRAY = ['"Keep going', "plain, with a comma", 'he said so"', '"Whole"', '5" nails', '"a" and "b"']


@pytest.mark.parametrize(
    ("header", "row", "name"),
    [
        ([], "ham\t{}", "column2"),
        ([], "{}\tham", "column1"),
        (["sentence\tlabel"], "{}\t1", "sentence"),
        (["id|text"], "7|{}", "text"),
        (["text"], "{}", "text"),
        ([], "{}", "column1"),
    ],
)
def test_a_corpus_that_quotes_nothing_has_a_row_on_each_line(tmp_path, header, row, name):
    table = read(write(tmp_path / "corpus", *header, *map(row.format, STRAY)), name)
    assert table.texts(name) == STRAY
    assert "quotes are part of the texts" in table.notes[0]


def test_two_quotes_that_may_swallow_rows_never_do_so_in_silence(tmp_path):
    lines = ["label\ttext", 'a\t"opens', "b\tbetween", 'a\tcloses"', "b\tlast"]
    with pytest.raises(InputError, match=r"line 2: a quoted cell runs from line 2 to line 4"):
        read(write(tmp_path / "a.tsv", *lines), "text")
    table = read(write(tmp_path / "a.csv", *(line.replace("\t", ",") for line in lines)), "text")
    assert table.texts("text") == ["opens\nb,between\na,closes", "last"]
    assert "runs from line 2 to line 4" in table.notes[0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["y,text", "a,fine", "b,one, two"], "line 3: the row has 3 cells"),
        (["y,text", "a,broken", "in two", "b,fine"], "line 3: the row has 1 cells"),
        (["y,text", "a,fine", 'b,"cut short', "a,fine"], "line 3: a quote opens a cell here"),
        (["y\ttext", 'a\t5" nail', "b\tone\ttwo"], "line 3: the row has 3 cells"),
        (["y,texts", "a,fine"], "has no column 'text'. Did you mean 'texts'"),
        (["ham\tfine", "spam\tgood"], "Without a header, the columns are column1"),
        (["text,text", "a,b"], "two columns are named 'text'"),
        ([""], "the file is empty"),
    ],
)
def test_a_broken_table_is_refused(tmp_path, lines, message):
    with pytest.raises(InputError, match=message):
        read(write(tmp_path / "a.csv", *lines), "text")


def test_the_names_show_the_header_and_the_separator(tmp_path):
    texts = ["a, b, c", "text, and, more", "Total, in, all"]
    lines = [
        "Text",
        "",
        "stars;text",
        *(f"{n};{text}" for n, text in zip("123", texts, strict=True)),
    ]
    lines += ["stars;text", "Source: a survey;"]
    table = read(write(tmp_path / "a.csv", *lines), "text", only=["text", "stars"])
    assert table.texts("text") == texts
    assert table.column("stars")[1].tolist() == [1, 2, 3]
    assert table.lines.tolist() == [4, 5, 6]
    assert table.rows_left_out == {"repeated header": 1, "text below": 1}


def test_a_title_may_be_the_name_of_the_column(tmp_path):
    path = write(tmp_path / "a.csv", "Text", "id,text", *(f"{n},word" for n in range(20)))
    assert read(path, "text").texts("text") == ["word"] * 20


def test_a_last_text_without_its_other_cells_is_kept_and_named(tmp_path):
    table = read(write(tmp_path / "a.csv", "text,y", "one,a", "two,b", "Source: us"), "text")
    assert table.texts("text") == ["one", "two", "Source: us"]
    assert "Kept line 4" in table.notes[0]


def test_a_workbook_says_which_sheet_lacks_the_column(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    book.create_sheet("Rows").append(["text"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"no column 'text'.*first of 2 sheets \(data.sheet\)"):
        read(tmp_path / "a.xlsx", "text")


def test_parquet_with_lists(tmp_path):
    columns = {"text": ["a", "b"], "tags": [["x"], ["x", "y"]], "size": [[1, 2], [3, 4]]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert read(path, "text", only=["size 1"]).texts("size 1") == ["2", "4"]
    with pytest.raises(InputError, match=r"the label 'tags' .* give each a column of 0 and 1"):
        read(path, "text", label="tags")
    with pytest.raises(InputError, match=r"'tags' .* holds no text"):
        read(path, "tags")


def test_a_row_that_adds_up_stays_if_it_has_a_text(tmp_path):
    rows = [f"thing {n},{n}" for n in range(1, 8)]
    assert len(read(write(tmp_path / "a.csv", "text,n", *rows, "Total,28"), "text")) == 8
    assert len(read(write(tmp_path / "a.csv", "text,n", *rows, ",28"), "text")) == 7


def test_an_empty_row_stays_only_for_predictions(tmp_path):
    path = write(tmp_path / "a.csv", "text", "one", "", '""', "two")
    assert read(path, "text").texts("text") == ["one", "two"]
    assert read(path, "text", every_row=True).texts("text") == ["one", "", "", "two"]


def test_spaces_after_separators_belong_to_no_text_if_the_header_has_them(tmp_path):
    table = read(write(tmp_path / "a.csv", "y, text", 'a, "one, two"', "b, three"), "text")
    assert table.texts("text") == ["one, two", "three"]


def test_columns_that_nobody_asks_for_hold_nothing_and_raise_nothing(tmp_path):
    rows = [[f"{n}", "a", "fine"] for n in range(9)] + [["oops", "b", "good"]]
    as_csv(tmp_path / "a.csv", ["id", "y", "text"], rows)
    table = read(tmp_path / "a.csv", "text", only=["y"])
    assert table.names == ["id", "y", "text"]
    assert table.texts("id") == [""] * 10
    assert table.texts("text")[-2:] == ["fine", "good"]


def test_arff_has_its_own_mark_for_no_text(tmp_path):
    head = ["@attribute text string", "@attribute n numeric", "@data"]
    path = write(tmp_path / "a.arff", *head, "{0 first,1 1}", "{1 2}", "?,3", "'?',4")
    assert read(path, "text").texts("text") == ["first", "", "", "?"]


def test_joined_files_keep_every_spelling(tmp_path):
    parts = [["Yes", "1.0", "ok"], ["yes", "1", "OK.", ""]]
    for index, texts in enumerate(parts):
        as_csv(tmp_path / f"{index}.csv", ["y", "text"], [["a", text] for text in texts])
    tables = [read(tmp_path / f"{index}.csv", "text") for index in range(2)]
    assert join(tables, "both").texts("text") == parts[0] + parts[1]
