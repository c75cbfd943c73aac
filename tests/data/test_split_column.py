import datasets
import pytest

from lora_rm.config.data import DataSettings
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.errors import DataError
from tests.data.reading import jsonl
from tests.data.test_store import prepare

MARKS = [
    "train",
    "Training",
    "train_prefs",
    "",
    "extra",
    "val",
    "dev",
    "test",
    "test_prefs",
    "test_v2",
    "OOD-Test",
]


def marked(marks, column="split"):
    return [{"prompt": f"[{mark}]", "chosen": "good", "rejected": "bad", column: mark} for mark in marks]


def prompts(records):
    return [record.prompt[0]["content"][1:-1] for record in records]


def read(data, purpose="training", **settings):
    settings, report = DataSettings(train=data, **settings), ReadReport()
    found = prompts(read_records(settings.train[0], settings, report, purpose))
    assert report.used + report.skipped.total() == report.rows
    assert not report.warnings
    return found


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (None, MARKS[:4]),
        ("train", MARKS[:4]),
        ("validation", ["val", "dev"]),
        ("test", ["test", "test_prefs"]),
        ("test_v2", ["test_v2"]),
        ("extra", ["extra"]),
        ("all", MARKS),
    ],
)
def test_training_reads_test_rows_only_when_asked(split, expected):
    assert read(marked(MARKS), split=split) == expected


def test_evaluation_leaves_out_training_rows_unless_there_are_no_others():
    assert read(marked(MARKS), "evaluation") == MARKS[3:]
    assert read(marked(["train"]), "evaluation") == ["train"]
    assert read(marked(MARKS), None) == MARKS


@pytest.mark.parametrize("purpose", ["training", "evaluation", None])
@pytest.mark.parametrize(
    ("marks", "split"),
    [
        (MARKS, "trian"),
        (["train"], "test"),
        (["test_v2"], "train"),
        (["val"], "train"),
        ([""], "test"),
        (["a", "b"], "train"),
    ],
)
def test_a_split_that_no_row_has_is_an_error(marks, split, purpose):
    with pytest.raises(DataError, match=rf"'{split}'.*data\.split"):
        read(marked(marks), purpose, split=split)


def test_a_file_of_test_rows_is_inspected_but_not_trained_on(tmp_path, cli):
    (file := tmp_path / "rows.jsonl").write_text(jsonl(marked(["test", "test_v2"])), encoding="utf-8")
    with pytest.raises(DataError, match=r"data\.split=all"):
        read(file)
    assert cli("inspect", str(file), "--export", "-").out.count("\n") == 2


@pytest.mark.parametrize("mark", ["testA", "TestV2", "held_out_v2", "devtest", "tst", "unseen"])
def test_beside_training_rows_any_other_mark_is_left_out(mark):
    assert read(marked([mark, "train", mark])) == ["train"]


@pytest.mark.parametrize("split", [None, "train"])
@pytest.mark.parametrize(
    "columns",
    [
        {"partition": "2024-01", "split": "test"},
        {"subset": "train", "split": "test"},
        {"set": "test_v2"},
        {"split_name": "test"},
        {"metadata": {"split": "test"}},
    ],
)
def test_any_column_can_keep_a_row_for_testing(columns, split):
    assert read([*marked(["kept"], "note"), marked(["x"], "note")[0] | columns], split=split) == ["kept"]


@pytest.mark.parametrize("names", [("training", "testing"), ("train", "holdout"), ("trainset", "held_out")])
def test_files_are_splits_under_the_same_names(tmp_path, names):
    for name in names:
        (tmp_path / f"{name}.jsonl").write_text(jsonl(marked([name], "note")), encoding="utf-8")
    with pytest.raises(DataError, match=r"data\.split"):
        read(tmp_path)
    assert read(tmp_path, split="train") == [names[0]]


def test_categories_are_not_splits():
    assert read(marked(["easy", "hard"])) == ["easy", "hard"]
    assert read(marked(["unit test", "test", "chat"], "subset")) == ["unit test", "chat"]


def test_a_split_that_a_folder_or_a_data_set_has_needs_no_column(tmp_path):
    parts = {"train": marked(["a"], "note"), "test": marked(["b"], "note"), "dev": marked(["hard"])}
    for name, rows in parts.items():
        (tmp_path / f"{name}.jsonl").write_text(jsonl(rows), encoding="utf-8")
    loaded = datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in parts.items()})
    for data in (tmp_path, {"rows": loaded}):
        assert (read(data, split="test"), read(data, split="dev")) == (["b"], ["hard"])
    assert read(tmp_path, split="all") == ["hard", "b", "a"]


@pytest.mark.parametrize("split", [None, "train"])
def test_one_file_serves_for_training_and_evaluation(tmp_path, monkeypatch, split):
    monkeypatch.setenv("LORA_RM_CACHE", str(tmp_path / "cache"))
    (file := tmp_path / "rows.jsonl").write_text(jsonl(marked(["train", "val"])), encoding="utf-8")
    data = prepare(file, eval=file, split=split)
    assert (prompts(data.train.records()), prompts(data.eval.records())) == (["train"], ["val"])
    assert data.reports[str(file)].skipped == ({} if split else {"marked as 'validation'": 1})
