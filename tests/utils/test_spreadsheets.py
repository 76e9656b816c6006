"""The spreadsheet readers."""

import csv
from datetime import date

import openpyxl
import pytest

from acd.utils.errors import InputError
from acd.utils.spreadsheets import read_spreadsheet


@pytest.mark.parametrize("text", ["INDEX\ta\tQuestion\n1\tx\ty", "index,A,question\n1,x,y", "index;A;question\n1;x;y"])
def test_read_spreadsheet_detects_delimiter_and_normalizes_header(tmp_path, text):
    path = tmp_path / "a.tsv"
    path.write_text(text)
    assert [row.fields for row in read_spreadsheet(path)] == [{"index": "1", "A": "x", "question": "y"}]


def test_read_spreadsheet_reads_long_cell_and_restores_csv_limit(tmp_path):
    original_limit = csv.field_size_limit()
    long_text = "a" * 1_000_000
    path = tmp_path / "a.tsv"
    path.write_text(f"index\timage\n1\t{long_text}")
    assert read_spreadsheet(path)[0].get("image") == long_text
    assert csv.field_size_limit() == original_limit < len(long_text)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["index", "A", "A"], [1, "x", "y"]], "row 1: duplicate column 'A'"),
        ([["My results"], ["A", "a"], [1, "x"]], "row 2: duplicate column 'A'"),
        ([["index", "A"], [1, date(2024, 1, 2)]], "cell B2: the text was converted to 2024-01-02"),
        ([["index", "A"], [1, "#NAME?"]], "cell B2: the text was converted to #NAME"),
    ],
)
def test_read_spreadsheet_rejects_ambiguous_workbook(tmp_path, rows, message):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=f"a.xlsx, {message}"):
        read_spreadsheet(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    "text",
    [
        'index, A, question\n1, "x, z", y\n',
        "index; A; question\n1; x, z; y\n",
        '```csv\nindex,A,question\n1,"x, z",y\n```\n',
        'Exported,2024-01-02\n\nindex,A,question\n1,"x, z",y\n',
        'Model,llava,\nindex,A,question\n1,"x, z",y\n',
        "Results, final\nindex\tA\tquestion\n1\tx, z\ty\n",
    ],
)
def test_read_spreadsheet_reads_typed_or_pasted_table(tmp_path, text):
    path = tmp_path / "a.csv"
    path.write_text(text)
    assert [row.fields for row in read_spreadsheet(path)] == [{"index": "1", "A": "x, z", "question": "y"}]
