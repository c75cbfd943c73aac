"""Tables are written so that no cell runs, and read back as the same text."""

import csv
import datetime
import json
import zipfile
from decimal import Decimal

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_rm.config.data import Source
from lora_rm.data import writing
from lora_rm.data.sources.stream import read_rows
from lora_rm.data.writing import SUFFIXES, open_table, write_table
from lora_rm.errors import DataError

FORMULAS = ["=1+1", " @SUM(A1)", "- a list", "+A1", "\t=1", "\r=1", "-2+3", "='a'!A1", "\n=1"]
TEXTS = [
    *FORMULAS,
    *(
        "'=1+1",
        "''-x",
        "'-v' is a flag",
        "'tis",
        "-5",
        "'-5",
        "+4",
        "007",
        "1.50",
        "0.25",
        "1e5",
        "-0",
        "5\n",
    ),
    *("0.00001", "12345678901234567890", " Paris", "end  ", "a\r\nb\rc\n", 'say "a", b', "\x00\x1b\x1a", " "),
    *("a\n\ufeffb", "_x000D_ _x005F_ x005F_", "_x0041\x01", "é\u2028\x85😀\uffff", "#N/A", "TRUE", "", "[1]"),
]
each_kind = pytest.mark.parametrize("suffix", SUFFIXES)


def read(path):
    return [row.fields for row in read_rows(Source(path=str(path)))]


def rows_of(texts):
    return [{"prompt": "Q", "response": text, "=name": text, "rewards truncated": "no"} for text in texts]


@each_kind
def test_text_reads_back_the_same(tmp_path, suffix):
    write_table(path := tmp_path / f"a{suffix}", rows_of(TEXTS))
    assert read(path) == rows_of(TEXTS)


@pytest.mark.parametrize("suffix", writing.SHEETS)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text("'\"=-+@ \t\r\n,;_x0D15.a\x01", max_size=6), min_size=20))
def test_any_text_reads_back_the_same(tmp_path_factory, suffix, texts):
    write_table(path := tmp_path_factory.getbasetemp() / f"any{suffix}", rows_of(texts))
    assert read(path) == rows_of(texts)


def test_no_cell_is_a_formula(tmp_path):
    write_table(tmp_path / "a.csv", [*rows_of(FORMULAS), {"prompt": -1.5, "response": "-2,5"}])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows, numbers = csv.reader(file)
    assert (header[2], numbers) == ("'=name", ["-1.5", "-2,5", "", ""])
    assert [row[1] for row in rows] == [f"'{text}" for text in FORMULAS]
    write_table(tmp_path / "a.xlsx", rows_of(FORMULAS))
    assert b"<f" not in zipfile.ZipFile(tmp_path / "a.xlsx").read("xl/worksheets/sheet1.xml")
    assert all(cell.quotePrefix for cell in openpyxl.load_workbook(tmp_path / "a.xlsx").active["B"][1:3])


def test_guards_come_off_after_another_program_saved_the_file(tmp_path):
    rows = rows_of(["=1+1", "- it isn't", "@bob's idea", "'-v' is a flag"])
    write_table(path := tmp_path / "a.csv", rows)
    pandas.read_csv(path).to_csv(path, index=False)
    assert read(path) == rows


@pytest.mark.parametrize("options", [{}, {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL}])
def test_an_apostrophe_in_any_other_file_is_text(tmp_path, options):
    texts = ["'- Who is there?' he said.", "'@bob thanks' is short.", "'=1+1", "'-5", " Paris "]
    frame = pandas.DataFrame({"prompt": "Q", "response": texts})
    frame.to_csv(path := tmp_path / "a.csv", index=False, lineterminator="\n", **options)
    assert [row["response"] for row in read(path)] == [*texts[:-1], "Paris"]


@each_kind
def test_a_column_that_only_the_last_row_has_is_kept(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr(writing, "_BATCH", 2)
    rows = [*[{"prompt": "a", "response": "b"}] * 4, {"prompt": "c", "response": "d", "note": "e"}]
    write_table(path := tmp_path / f"a{suffix}", rows)
    assert read(path)[-1] == rows[-1]


def test_a_workbook_keeps_its_numbers_and_dates(tmp_path):
    values = ["Q", "007", 3.5, datetime.datetime(2024, 2, 1), True, 0.25]
    book = openpyxl.Workbook()
    book.active.append(["prompt", "response", "price", "day", "seen", "share"])
    book.active.append(values)
    book.active["C2"].number_format, book.active["F2"].number_format = '"$"0.00', "0%"
    book.save(tmp_path / "in.xlsx")
    write_table(tmp_path / "out.xlsx", [*read(tmp_path / "in.xlsx"), {"price": "12", "share": 2**60}])
    first, second = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1:]
    assert (list(first), second[2], second[5]) == (values, 12, str(2**60))
    assert read(tmp_path / "out.xlsx")[:1] == read(tmp_path / "in.xlsx")


def test_parquet_keeps_its_types(tmp_path):
    table = pyarrow.table(
        {
            "small": pyarrow.array([1, None], pyarrow.int8()),
            "single": pyarrow.array([0.1, float("nan")], pyarrow.float32()),
            "when": pyarrow.array([1_000_000_001, 2], pyarrow.timestamp("ns", "UTC")),
            "price": pyarrow.array([Decimal("1.50"), None], pyarrow.decimal128(9, 2)),
            "chat": [[{"role": "user", "content": "a"}], []],
            "tags": pyarrow.array([[("a", 1)], None], pyarrow.map_(pyarrow.string(), pyarrow.int32())),
            "reward": [1, 2],
        }
    )
    pyarrow.parquet.write_table(table, source := tmp_path / "in.parquet")
    with open_table(tmp_path / "out.parquet", like=[source]) as output:
        for row in read(source):
            output.write(row | {"reward": 0.5})
    found = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert found.schema.types == [*table.schema.types[:-1], pyarrow.float64()]
    assert str(found.drop(["reward"]).to_pylist()) == str(table.drop(["reward"]).to_pylist())


@pytest.mark.parametrize("batch", [1, 10])
def test_a_parquet_column_of_mixed_shapes_is_text(tmp_path, monkeypatch, batch):
    monkeypatch.setattr(writing, "_BATCH", batch)
    chat = [{"role": "user", "content": "a"}]
    columns = {"prompt": [["b"], "ab"], "chat": ["a", chat], "id": [1, "x"], "n": [1, 0.5], "none": [{}, {}]}
    columns |= {"meta": [{"a": 1}, {"b": "c"}], "huge": [2**70, 1], "flag": [True, 2]}
    write_table(path := tmp_path / "a.parquet", ({k: v[i] for k, v in columns.items()} for i in (0, 1)))
    assert pyarrow.parquet.read_table(path).to_pydict() == {
        **{"prompt": ['["b"]', "ab"], "chat": ["a", json.dumps(chat)], "id": ["1", "x"], "n": [1, 0.5]},
        **{"none": ["{}", "{}"], "meta": [{"a": 1, "b": None}, {"a": None, "b": "c"}]},
        **{"huge": [str(2**70), "1"], "flag": ["True", "2"]},
    }


def test_what_a_workbook_cannot_hold_is_refused_and_leaves_the_earlier_file(tmp_path, monkeypatch):
    write_table(path := tmp_path / "a.xlsx", rows_of(["x" * 32_767]))
    with pytest.raises(DataError, match=r"a\.xlsx, row 3: 'response' is longer"):
        write_table(path, rows_of(["a", "😀" * 16_384]))
    monkeypatch.setattr(writing, "_XLSX_ROWS", 2)
    with pytest.raises(DataError, match=r"row 4: .* 2 rows"):
        write_table(path, rows_of("abc"))
    assert (read(path), list(tmp_path.iterdir())) == (rows_of(["x" * 32_767]), [path])


def test_a_workbook_reads_back_the_same_after_another_program_saved_it(tmp_path):
    rows = rows_of([" Paris", "end  ", "\x1b[0m"])
    write_table(path := tmp_path / "a.xlsx", rows)
    assert not zipfile.ZipFile(path).comment
    openpyxl.load_workbook(path).save(path)
    assert read(path) == rows
