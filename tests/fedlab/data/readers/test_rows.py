"""No row is dropped or invented without a word."""

import random
from datetime import datetime

import openpyxl
import pandas as pd
import pytest
from tables import opened, write

from fedlab import InputError
from fedlab.data.readers import sheets
from fedlab.data.readers.delimited import read_csv
from fedlab.data.readers.frames import read_parquet
from fedlab.data.readers.sheets import read_xlsx

HEADER = "region,x,y\n"
NORTH, SOUTH = "north,1,2.5\nnorth,2,3\nnorth,4,1\n", "south,8,7\nsouth,5,2\nsouth,3,4.5\n"
BODY = NORTH + SOUTH


def read(folder, text, **options):
    (folder / "a.csv").write_text(text, encoding="utf-8")
    return read_csv(folder / "a.csv", **options)


@pytest.mark.parametrize(
    ("text", "left_out", "said"),
    [
        (HEADER + BODY + "Grand Total,23,20\n", {"totals": 1}, "line 8, with totals"),
        (HEADER + BODY + "Grand Total,3.8,3.3\n", {"totals": 1}, "line 8, with totals"),
        (HEADER + BODY + ",23,20\n", {"totals": 1}, "line 8, with totals"),
        (HEADER + "All,23,20\n" + BODY, {"totals": 1}, "line 2, with totals"),
        (HEADER + BODY + "Sum,23,20\nAverage,3.833,3.333\n", {"totals": 2}, "(8, 9)"),
        (
            HEADER + NORTH + "north Total,7,6.5\n" + SOUTH + "south Total,16,13.5\nTotal,23,20\n",
            {"totals": 3},
            "(5, 9, 10)",
        ),
        (HEADER + NORTH + "\ufeffRegion,X,Y\n" + SOUTH, {"repeated header": 1}, "line 5"),
        (HEADER + NORTH + ",,\n" + SOUTH, {"empty": 1}, "line 5"),
        (HEADER + BODY + "6 rows selected,,\n", {"text below": 1}, "line 8"),
        ("Sales of May\n" + BODY, {}, "above line 2 for a title"),
        ("6,2\n" + BODY, {}, "above line 2 for a title"),
    ],
)
def test_lines_that_are_no_rows(tmp_path, text, left_out, said):
    table = read(tmp_path, text)
    assert table.values[:, 1].tolist() == [1, 2, 4, 8, 5, 3]
    assert table.columns[0].categories == ("north", "south")
    assert table.rows_left_out == left_out and said in " ".join(table.notes)


def test_a_category_named_sum_stays(tmp_path):
    table = read(tmp_path, "op,a,y\nsum,9,0\nmean,1,0\nmax,2,1\nsum,3,1\n")
    assert (len(table), table.notes) == (4, [])
    table = read(tmp_path, HEADER + BODY + "sum,2,2\n")
    assert len(table) == 7 and "Kept line 8" in table.notes[0]


def test_totals_in_parquet_are_named(tmp_path):
    pd.read_csv(write(tmp_path / "a.csv", HEADER + BODY + "Total,23,20")).to_parquet(tmp_path / "p")
    assert "row 7" in read_parquet(tmp_path / "p").notes[0]


@pytest.mark.parametrize("header", ["kind,1,2", "kind,2019,2020", "kind,410,435.5"])
def test_a_header_of_numbers(tmp_path, header):
    table = read(tmp_path, header + "\n" + BODY * 3)
    assert (table.names, len(table)) == (header.split(","), 18) and "header" in table.notes[0]


def test_a_count_line_as_wide_as_the_rows(tmp_path):
    table = read(tmp_path, "20 2\n" + "7.5 1\n" * 20)
    assert (len(table), table.rows_left_out) == (20, {"count": 1})


def test_spaces_and_tabs_mixed(tmp_path):
    table = read(tmp_path, '18.0   8  3\t"a b"\n15.5   4  1\t"c\td e"\n16.0\t6 2\tf\n')
    assert table.values[:, :3].tolist() == [[18, 8, 3], [15.5, 4, 1], [16, 6, 2]]
    assert read(tmp_path, "1 234.5\ta\n2 000.5\tb\n").values[:, 0].tolist() == [1234.5, 2000.5]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            'x,item,y\n1,"special,p\n2,nut,q\n3,pipe 12",p\n',
            "quoted cell runs from line 2 to line 4",
        ),
        ("born,y\n3/15/99,p\n1/2/98,q\n", "'born' has two-digit years, and the latest, '3/15/99'"),
    ],
)
def test_a_guess_is_told(tmp_path, text, said):
    assert said in read(tmp_path, text).notes[0]


def workbook(path, **rows_by_sheet):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_sheet_is_read_as_a_csv_file_is(tmp_path):
    rows = [["Export"], [], ["day", "dose", "code", "y"]]
    rows += [
        [datetime(1970, 1, 3, 12), 1.234, "a\nb", True],
        [datetime(1970, 1, 5), "#N/A", 7, False],
    ]
    path = workbook(tmp_path / "a.xlsx", notes=[["x", "y"], [1, 2]], rows=[*rows, ["Total", 1.234]])
    assert "the first of 2 sheets" in read_xlsx(path).notes[0]
    for sheet in ("rows", 2):
        table = read_xlsx(path, sheet=sheet)
        assert table.values[:, 0].tolist() == [2.5, 4] and table.values[0, 1] == 1.234
        assert (table.texts("code"), table.texts("y")) == (["a b", "7"], ["True", "False"])
        assert (table.lines.tolist(), table.rows_left_out) == ([4, 5], {"totals": 1})
    with pytest.raises(InputError, match="Did you mean 'rows'"):
        read_xlsx(path, sheet="row")


def test_a_folder_of_workbooks_counts_its_rows(tmp_path):
    workbook(tmp_path / "a.xlsx", s=[["x", "y"], [1, "p"], [2, "q"], [3, None]])
    write(tmp_path / "b.csv", "x,y", "4,p", ",", "5,q")
    data, schema = opened({"path": tmp_path, "test_fraction": 0.0}, {"count": 2})
    assert (schema.client_names, schema.mean) == (["a", "b"], [3])
    train = data.tables[0]
    assert (train.rows_read, train.rows_left_out) == (6, {"no label": 1, "empty": 1})


def test_workbooks_that_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="as an Excel workbook"):
        read_xlsx(write(tmp_path / "b.xlsx", "x,y"))
    monkeypatch.setattr(sheets, "MAX_SHEET_CELLS", 100)
    with pytest.raises(InputError, match="limit of 100 cells"):
        read_xlsx(workbook(tmp_path / "a.xlsx", s=[[1] * 20] * 20))


SAMPLES = [
    HEADER + BODY + "Total,23,20\n",
    'Title\nday;dose;y\n31.12.24;1.234,5;"a\nb"\n01.02.2024;7%;ja\n;;\n',
    '3 3\n1.5  2\t"a b"\n2 3\tc\n2024-01-01 1 y\n',
    "x\n1\n\n2\n",
]
PIECES = [*',;\t|" \n\r.-0159e%(²٣\ufeff', "Total", "mean", "1e999", "inf", "1/2/03", "sep=", "NA"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [400, pytest.param(30_000, marks=pytest.mark.long)])
def test_any_damage_gives_a_table_or_an_input_error(tmp_path, count):
    rng, tables = random.Random(count), 0
    for _ in range(count):
        text = rng.choice(SAMPLES)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text) + 1)
            junk = "".join(rng.choices(PIECES, k=rng.randint(0, 3)))
            text = text[:at] + junk + text[at + rng.choice([0, 0, 1, 3, 30]) :]
        options = rng.choice(
            [{}, {}, {"header": False}, {"separator": " "}, {"every_row": True, "only": ["x"]}]
        )
        try:
            table = read(tmp_path, text, **options)
        except InputError:
            continue
        tables += 1
        assert table.values.shape == (len(table.lines), len(table.columns)), text
        assert (table.lines[1:] > table.lines[:-1]).all(), text
    assert count / 10 < tables < count
