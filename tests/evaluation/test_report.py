import csv
import json
from html.parser import HTMLParser

import numpy as np
import pytest

from lora_rm.artifacts.readout import Readout
from lora_rm.data.examples import TextExamples
from lora_rm.evaluation.assessment import Assessment
from lora_rm.evaluation.figures import measure_model
from lora_rm.evaluation.mistake_files import mistake_columns, write_mistakes
from lora_rm.evaluation.mistakes import find_mistakes
from lora_rm.evaluation.report.html import write_training_report
from lora_rm.evaluation.verdict import judge
from lora_rm.records import Comparison, Record, as_messages

MARKUP = '<script>alert(1)</script><img src="x" onerror="y"> {{ 7 * 7 }} $\\frac{$'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def pair(prompt, chosen, rejected, probability=1.0, **fields):
    responses = [as_messages(text, "assistant") for text in (chosen, rejected)]
    return Record(as_messages(prompt, "user"), responses, [Comparison(0, 1, probability)], **fields)


def report(folder, records, sides, trained=None):
    data, figures = TextExamples(records), None
    if records:
        values = np.zeros((len(data.conversations), 1))
        values[data.sides, 0] = sides
        figures = measure_model(data, values, Readout(), trained=trained)
    write_training_report(folder, records, sides, Readout(), figures, judge(figures))
    return folder / "report.html"


def write_metrics(folder, steps):
    lines = [{"step": step, "split": "train", "loss": 1 / step, "accuracy": 0.5} for step in range(1, steps)]
    text = "".join(json.dumps(line) + "\n" for line in lines) + '{"step": '
    (folder / "metrics.jsonl").write_text(text, encoding="utf-8")


def test_report_is_self_contained_in_order_and_keeps_text_as_text(tmp_path):
    write_metrics(tmp_path, 5)
    records = [pair(MARKUP, "a\x1b[2J\u202e\ud800", MARKUP, source=MARKUP, row=7), pair("q", "bb", "c")]
    page = Page(report(tmp_path, records, [[0, 1], [2, 0]]))
    assert "script" not in page.tags
    assert len(page.addresses) == 3
    assert all(address.startswith("data:image/svg+xml") for address in page.addresses)
    assert f"{MARKUP}, row 7" in page.text
    assert r"a\x1b[2J\u202e\ud800" in page.text
    headings = ["Do not use", "Verdict", "Training", "Slices", "Worst"]
    assert sorted(headings, key=page.text.index) == headings


@pytest.mark.parametrize(
    ("records", "words"),
    [([], "lora-rm evaluate"), ([pair("q", "a", "b", 0.5)], "a tie"), ([pair("q", "a", "b")], "50.0%")],
)
def test_report_of_a_run_with_next_to_nothing(tmp_path, records, words):
    rewards = np.zeros(len(records))
    assert words in Page(report(tmp_path, records, [rewards, rewards])).text


def test_a_runs_report_sets_apart_the_prompts_that_it_trained_on(tmp_path):
    records = [pair("old", "a", "b"), pair("new", "a", "b")]
    trained = TextExamples(records[:1]).ties()
    text = Page(report(tmp_path, records, [[1, 0], [0, 1]], trained)).text
    assert "new prompts is 0.0%" in text
    assert "1 of the 2" in text


@pytest.mark.slow
def test_a_report_is_small_and_does_not_grow_with_the_run(tmp_path):
    def size(count):
        write_metrics(tmp_path, count)
        random = np.random.default_rng(0)
        chosen, rejected = random.normal(1, size=count), random.normal(size=count)
        sources = [f"s{n % (count // 50)}" for n in range(count)]
        records = [pair(f"q{n}", "a" * (n % 90), "b" * (n % 70), source=sources[n]) for n in range(count)]
        for worst in np.argsort(chosen - rejected)[:20]:
            records[worst] = pair(f"{worst}" + "<" * 200_000, '"' * 200_000, "&" * 200_000)
        return report(tmp_path, records, [chosen, rejected]).stat().st_size

    small, large = size(2000), size(6000)
    assert large < min(small + 20_000, 1_500_000)


def test_mistakes_come_most_confident_first_and_are_no_formulas(tmp_path):
    data = TextExamples(
        [
            pair("mild", "a", "b", source="f.csv", row=2),
            pair("right", "a", "b"),
            pair("tie", "a", "b", 0.5),
            pair("=1+1", " @SUM(A1)", "- \u00e9", 0.1, source="f.csv", row=5),
        ]
    )
    mistakes = list(find_mistakes(Assessment("run", data, np.c_[[0.0, 1, 1, 0, 0, 9, 5, 0]], Readout())))
    assert [(each["row"], each["reward_gap"]) for each in mistakes] == [(5, -5), (2, -1)]
    write_mistakes(tmp_path / "m.jsonl", mistakes, mistake_columns(data))
    written = list(map(json.loads, (tmp_path / "m.jsonl").read_bytes().splitlines()))
    assert written == [each | {"label_prefers": None, "model_prefers": None} for each in mistakes]
    write_mistakes(tmp_path / "m.csv", mistakes, mistake_columns(data))
    with (tmp_path / "m.csv").open(encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    assert [first[key] for key in ("prompt", "chosen", "rejected")] == ["'=1+1", "'- \u00e9", "' @SUM(A1)"]
    assert first["reward_gap"] == "-5.0"
