import csv
import datetime
import gzip
import io
import json
import re
import sys

import openpyxl
import pytest

from lora_rm.config.data import DataSettings, as_sources
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.sources import jsons
from lora_rm.data.sources.stream import read_rows, source_fingerprint
from lora_rm.errors import ConfigError, DataError
from tests.data.reading import jsonl, pair, read

TRIPLES = [
    ("Où est le café?", 'À gauche; "tout" près,\nà côté.', "N/A"),
    ("Which agent?", "007", "null"),
    ("A dozen dozens?", "144", "    return 12"),
]
ROWS = [dict(zip(("prompt", "chosen", "rejected"), triple, strict=True)) for triple in TRIPLES]
EXPECTED = [pair(*triple) for triple in TRIPLES]
HEADER = ["Prompt ", "Response A", "RESPONSE_B", "winner"]
CELLS = [[prompt, bad, good, "B"] for prompt, good, bad in TRIPLES]


def table(rows=(HEADER, *CELLS), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def workbook(folder, change=lambda sheet: None, rows=(HEADER, *CELLS)):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    change(book.active)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


FILES = {
    "plain.jsonl": jsonl(ROWS),
    "marked.jsonl": jsonl(ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": jsonl(ROWS).encode("utf-16"),
    "big_endian.jsonl": jsonl(ROWS).encode("utf-16-be"),
    "widest.csv": table().encode("utf-32"),
    "unpacked_by_a_browser.jsonl.gz": jsonl(ROWS),
    "packed.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "packed_unnamed": gzip.compress(table().encode()),
    "lines.json": jsonl(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "keyed.json": json.dumps({f"id{index}": row for index, row in enumerate(ROWS)}, indent=1),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}),
    "plain.csv": table(),
    "western.csv": table(delimiter=";").encode("cp1252"),
    "unmarked.tsv": table(delimiter="\t").encode("utf-16-le"),
    "windows.csv": table(lineterminator="\n").replace("\n", "\r\n"),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "titled.csv": table(
        [["Batch 3, May", "", "", ""], ["By", "team"], [], HEADER, *CELLS, [""] * 4], delimiter=";"
    ),
    "joined.csv": table([HEADER, CELLS[0], [], HEADER, *CELLS[1:]]),
    "indexed.csv": table([["", *HEADER], *([index, *row] for index, row in enumerate(CELLS))]),
    "padded.csv": table([HEADER, *([f" {row[0]} ", *row[1:]] for row in CELLS)]),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    found, report = read(save(tmp_path, name, FILES[name]))
    assert found == EXPECTED
    assert report.rows == 3


@pytest.mark.parametrize("name", ["plain.jsonl", "packed.jsonl.gz", "indented.json", "western.csv"])
def test_stdin(tmp_path, monkeypatch, name):
    with save(tmp_path, name, FILES[name]).open(encoding="utf-8") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert read("-")[0] == EXPECTED
        assert not file.closed


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl(ROWS) + '\n{"prompt": "cut', "line 5: .*JSON"),
        ("a.jsonl", jsonl(ROWS) + "[1]\n", r"line 4: .*\[1\]"),
        (
            "a.jsonl",
            '{"prompt": "p", "chosen": "a", "rejected": "b", "chosen": "c"}',
            "'chosen' appears twice",
        ),
        ("a.jsonl", jsonl(ROWS) + '{"a":' * 5000 + "1" + "}" * 5000, "line 4: .* nested deeper"),
        ("a.jsonl", '{"a":' * 101 + "1" + "}" * 101, "line 1: .* nested deeper"),
        ("a.jsonl", '{"prompt": "p", "chosen": "\\ud83d", "rejected": "b"}', "'chosen'.*Unicode"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "cut off"),
        ("a.json", json.dumps([ROWS[0], {"prompt": "p"}], indent=1), "line 7: field 'chosen' is missing"),
        ("a.jsonl.gz", gzip.compress(jsonl(ROWS).encode())[:-12], "damaged"),
        ("a.jsonl.gz", gzip.compress(b"")[:10] + b"\xff" * 50, "damaged"),
        ("a.png", b"\x89PNG" + bytes(100), "not text"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", "version https://git-lfs", "LFS"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Excel"),
        ("a.parquet", b"PAR1 and no more", "Parquet"),
        ("a.csv", table() + 'p,"never closed,b,A\n', "line 6: .*quoted"),
        ("a.csv", table() + "p,one, two,b,A\n", "line 6: .* 5 cells"),
        ("a.csv", table() + ",a,b,A\n", "line 6: field 'Prompt' is empty.*merged"),
        ("a.csv", table() + "p,#NAME?,b,A\n", "'Response A' holds '#NAME\\?'"),
        ("a.csv", "prompt,chosen,rejected,chosen\np,a,b,c\n", "data.columns.chosen=chosen_"),
        ("a.csv", 'prompt;chosen;rejected;margin\np;a;b;"1,234"\n', "'margin'.*'1,234'"),
        ("a.csv", "prompt,chosen,rejected\np,\"['a']\",\"['b', 'c']\"\n", "data.format=best_of_n"),
        ("a.csv", b"prompt,chosen,rejected\n" + "шляпы,да,нет".encode("cp1251"), "line 2: .*data.encoding"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_broken_file_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message) as caught:
        read(save(tmp_path, name, content))
    assert name in str(caught.value)


def test_another_encoding_and_decimal_commas(tmp_path):
    path = save(tmp_path, "a.csv", b"prompt;chosen;rejected;margin\n" + "шляпы;да;нет;1,5".encode("cp1251"))
    assert read(path, encoding="cp1251")[0] == [pair("шляпы", "да", "нет", margin=1.5)]


def test_a_byte_order_mark_wins_over_the_setting(tmp_path):
    assert read(save(tmp_path, "a.csv", table().encode("utf-8-sig")), encoding="gbk")[0] == EXPECTED


def test_one_bad_byte_costs_a_utf8_file_only_its_row(tmp_path):
    content = table().encode() + "Café?,oui,non,A\n".encode("cp1252")
    found, report = read(save(tmp_path, "a.csv", content), on_error="skip")
    assert (found, report.skipped) == (EXPECTED, {"malformed": 1})


def test_reading_goes_on_after_an_overlong_line(tmp_path, monkeypatch):
    monkeypatch.setattr(jsons, "MAX_ROW_CHARACTERS", 200)
    path = save(tmp_path, "a.jsonl", jsonl([ROWS[0], {**ROWS[0], "chosen": "x" * 900}, *ROWS[1:], {}]))
    found, report = read(path, on_error="skip")
    assert found == EXPECTED
    assert re.search("line 2: .*limit", report.errors[0])
    assert "line 5" in report.errors[1]


def test_json_lines_stream(tmp_path):
    path = save(tmp_path, "a.jsonl", jsonl(ROWS * 100) + "broken")
    records = read_records(as_sources(path)[0], DataSettings(), ReadReport())
    assert next(records).row == 1
    assert len(read(path, max_rows=300)[0]) == 300


def test_workbook_cells_keep_the_text_that_they_show(tmp_path):
    def change(sheet):
        sheet["C4"], sheet["C5"] = 7, 144
        sheet["C4"].number_format = "000"
        sheet["F4"] = "#REF!"  # In no column that is used.
        sheet.merge_cells("A1:D1")
        sheet.parent.create_sheet("Notes", 0).append(["Rate", "every", "row"])

    assert read(workbook(tmp_path, change, [["Round 1"], HEADER, *CELLS]))[0] == EXPECTED


def test_a_merged_prompt_belongs_to_all_its_rows(tmp_path):
    found, _ = read(workbook(tmp_path, lambda sheet: sheet.merge_cells("A3:A4")))
    assert found[2] == pair("Which agent?", *TRIPLES[2][1:])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("#DIV/0!", "spreadsheet error"),
        ("=1+1", "formula"),
        (datetime.date(2020, 1, 2), "a date"),
    ],
)
def test_a_cell_whose_text_is_lost_is_an_error(tmp_path, value, message):
    with pytest.raises(DataError, match=rf"sheet 'Sheet', row 3: field 'Response A'.*{message}"):
        read(workbook(tmp_path, lambda sheet: sheet.cell(3, 2, value)))


def test_several_sheets_of_data_need_a_choice(tmp_path):
    def change(sheet):
        sheet.parent.copy_worksheet(sheet).title = "2024"
        sheet.delete_rows(2)

    path = workbook(tmp_path, change)
    with pytest.raises(DataError, match=r"\['Sheet', '2024'\].*data\.sheet"):
        read(path)
    assert read(path, sheet=2024)[0] == read({"path": path, "sheet": "2024"})[0] == EXPECTED


def test_folders_and_globs_read_each_file_in_its_own_shape(tmp_path):
    save(tmp_path, "a.jsonl", jsonl(ROWS[:1]))
    save(tmp_path, "b.csv", table([HEADER, *CELLS[1:]]))
    assert read(str(tmp_path / "*.*"))[0] == EXPECTED
    save(tmp_path, "README.md", "Not data.")
    found, report = read(tmp_path)
    assert (found, report.format) == (EXPECTED, "pairs, verdict")


def test_a_row_of_totals_is_not_a_rated_blank_reply(tmp_path):
    rows = "prompt,response,rating\nSum,42,5\nSum,41,1\n"
    assert len(read(save(tmp_path, "a.csv", rows))[0]) == 1
    with pytest.raises(DataError, match=r"line 4: .*totals"):
        read(save(tmp_path, "a.csv", rows + "Total,,6\n"))


def test_a_folder_never_mixes_its_splits(tmp_path):
    save(tmp_path, "data/train-0.jsonl", jsonl(ROWS[:2]))
    save(tmp_path, "data/test-0.jsonl", jsonl(ROWS[2:]))
    with pytest.raises(DataError, match=r"test, train.*data\.split"):
        read(tmp_path)
    assert read(tmp_path, split="test")[0] == EXPECTED[2:]


def test_a_missing_file_gets_a_suggestion(tmp_path):
    save(tmp_path, "pairs.jsonl", "")
    with pytest.raises(DataError, match=r"pairs\.jsonl'\?"):
        read(tmp_path / "pair.jsonl")


def test_datasets_parquet_and_data_frames(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_list(EXPECTED)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_pandas().to_csv(tmp_path / "a.csv")
    splits = datasets.DatasetDict(train=dataset, test=dataset.select([0]))
    splits.save_to_disk(tmp_path / "saved")
    for data in (
        dataset,
        splits,
        dataset.to_pandas(),
        iter(ROWS),
        *map(tmp_path.joinpath, ("a.parquet", "a.csv", "saved")),
    ):
        assert read(data)[0] == EXPECTED
    assert read(tmp_path / "saved", split="test")[0] == EXPECTED[:1]


def test_a_short_name_loads_the_parquet_copy_of_a_scripted_set(monkeypatch):
    import datasets

    calls = []

    def load_dataset(path, config=None, **options):
        calls.append((path, config or options["data_dir"], options.get("revision")))
        if "revision" not in options:
            raise RuntimeError("Dataset scripts are no longer supported, but found x.py")
        return {"validation": [], "train": ROWS}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("hfsummary")[0] == EXPECTED
    assert calls[-1] == ("openai/summarize_from_feedback", "comparisons", "refs/convert/parquet")
    settings = DataSettings(eval="hfsummary")
    with pytest.raises(DataError, match=r"data\.eval.*split"):
        next(read_records(settings.eval[0], settings, ReadReport()))


def test_sources_are_told_from_rows():
    sources = as_sources(["a.jsonl", {"path": "o/n", "split": "test", "weight": 2}, ROWS])
    assert [source.name for source in sources] == ["a.jsonl", "o/n:test", "<rows 3>"]
    (source,) = as_sources([{**ROWS[0], "path": "a.py"}])
    assert next(read_rows(source)).fields["path"] == "a.py"
    with pytest.raises(ConfigError, match=r"'chosen'\?"):
        as_sources({"path": "a.jsonl", "columns": {"choosen": "x"}})


def test_the_fingerprint_follows_the_content(tmp_path):
    def of(data, **settings):
        return source_fingerprint(DataSettings(**settings).resolve(as_sources(data)[0]))

    before = of(save(tmp_path, "a.jsonl", jsonl(ROWS)))
    assert of(save(tmp_path, "b.jsonl", jsonl(ROWS))) == before
    assert of(save(tmp_path, "a.jsonl", jsonl(ROWS[::-1]))) != before
    assert of(ROWS) == of(list(ROWS)) != of(ROWS[::-1])
    assert of("-") is of(ROWS, format=dict) is None
