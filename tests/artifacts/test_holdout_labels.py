"""A hold-out with labels or attributes reads back whole."""

import json

import pytest

from lora_rm.artifacts.holdout import read_holdout, write_holdout
from lora_rm.config.data import DataSettings, Source
from lora_rm.data.formats.items import by_scores, weighted_by
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.errors import DataError
from lora_rm.records import Comparison, Label, Record

PROMPT = [{"role": "user", "content": "Why?"}]


def replies(count):
    return [[{"role": "assistant", "content": f"Reply {index}"}] for index in range(count)]


def rated(count):
    labels = [Label(i, "rating", i % 5, "", 1 + i / 8, 10 + i, {"labels": f"m{i}"}) for i in range(count)]
    implied = weighted_by(labels, by_scores([label.value for label in labels]))
    return Record(PROMPT, replies(count), implied, {}, "stars", 10, {"source": "web"}, labels)


def meaning(record):
    """A record's content, whatever the order of its responses."""
    texts = [response[0]["content"] for response in record.responses]
    comparisons = [
        (texts[c.chosen], texts[c.rejected], c.probability, c.margin, c.weight, c.attribute)
        for c in record.comparisons
    ]
    labels = [
        (texts[e.response], e.kind, e.value, e.attribute, e.weight, e.row, e.columns) for e in record.labels
    ]
    origin = record.source, record.row, record.columns, record.stands_alone
    return record.prompt, record.template_kwargs, sorted(comparisons), labels, origin


def test_every_kind_of_record_reads_back(tmp_path):
    both = [Label(0, "good_bad", 1.0, "safe", row=3), Label(0, "rating", 2.5, "style", row=3)]
    opposed = [Comparison(0, 1, attribute="better"), Comparison(1, 0, 0.75, attribute="safer")]
    records = [
        Record(
            PROMPT, replies(2), [Comparison(1, 0, margin=2.0)], {"thinking": True}, "pairs", 1, {"row": 7}
        ),
        rated(7),
        Record(PROMPT, replies(1), [], {}, "rubric", 3, {}, both, stands_alone=True),
        Record(PROMPT, replies(1), [], {}, "rubric", 3, {}, both, stands_alone=True),
        Record(PROMPT, replies(2), opposed, {}, "votes", 4),
    ]
    write_holdout(path := tmp_path / "holdout.jsonl", lambda: records)
    as_data = read_records(Source(path=str(path)), DataSettings(), report := ReadReport())
    for found in (read_holdout(path), as_data):
        assert [*map(meaning, found)] == [*map(meaning, records)]
    assert (report.used, report.labels, report.comparisons) == (5, 9, 24)


def test_the_file_grows_with_the_labels_and_not_with_their_pairs(tmp_path):
    write_holdout(path := tmp_path / "holdout.jsonl", lambda: [rated(256)])
    assert path.stat().st_size < 256 * 400


@pytest.mark.parametrize("damage", [{"response": 9}, {"kind": "stars"}, {"value": "4"}])
def test_a_damaged_label_names_its_line(tmp_path, damage):
    write_holdout(path := tmp_path / "holdout.jsonl", lambda: [rated(2)])
    line = json.loads(path.read_text())
    line["labels"][0] |= damage
    path.write_text(json.dumps(line) + "\n")
    with pytest.raises(DataError, match=r"line 1: field '(labels|comparisons)'"):
        list(read_holdout(path))
