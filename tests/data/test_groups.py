import random

import numpy as np
import pytest

from lora_rm.config.data import DataSettings
from lora_rm.data.examples import TextExamples
from lora_rm.data.groups import TIE, links_of
from lora_rm.data.reading import read_records
from lora_rm.data.report import ReadReport
from lora_rm.errors import DataError
from lora_rm.evaluation.sets import all_pairs
from lora_rm.records import Record
from tests.data.reading import assistant, user
from tests.data.test_store import prepare


@pytest.fixture(autouse=True)
def _cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_RM_CACHE", str(tmp_path / "cache"))


def examples(rows, **settings):
    data = DataSettings(train=rows, **settings)
    return TextExamples(read_records(data.train[0], data, ReadReport(), "training"))


def groups(rows, **settings):
    """The `case` of the rows in each group."""
    found, members = examples(rows, **settings), {}
    for group, row in zip(found.group.tolist(), found.judgments["row"].tolist(), strict=True):
        members.setdefault(group, set()).add(rows[row - 1]["case"])
    return sorted(map(sorted, members.values()))


def each_alone(count):
    return [[case] for case in range(count)]


def copies(cases, times):
    return [
        {"system": f"Time: {time}", "prompt": f"Q{n}", "chosen": f"yes {n}", "rejected": "no", "case": n}
        for n in range(cases)
        for time in range(times)
    ]


def dialogue(case, turns=3, opening=(), reply=None):
    """A row for each turn. The conversation goes on from the chosen reply."""
    rows, history = [], []
    exchanges = [*opening, *((f"Q{case}.{n}", reply or f"A{case}.{n}") for n in range(turns))]
    for question, answer in exchanges:
        history.append(user(question))
        rows.append({"prompt": [*history], "chosen": answer, "rejected": "Sorry, no.", "case": case})
        history.append(assistant(answer))
    return rows


def dialogues(count, **options):
    return [row for case in range(count) for row in dialogue(case, **options)]


def timed(rows):
    return [row | {"system": f"Time: {number}"} for number, row in enumerate(rows)]


@pytest.mark.parametrize(("cases", "times"), [(40, 12), (6, 100), (2, 5)])
def test_copies_that_differ_in_the_system_message_are_one_group(cases, times):
    assert groups(copies(cases, times)) == each_alone(cases)


@pytest.mark.parametrize(("cases", "times"), [(4, 50), (1, 100)])
def test_copies_that_differ_in_a_date_or_time_are_one_group_however_many(cases, times):
    rows = [
        row | {"system": f"Now: 2026-03-{n % 28 + 1:02}T{n // 60:02}:{n % 60:02}"}
        for n, row in enumerate(copies(cases, times))
    ]
    assert groups(rows + copies(cases + 300, 1)[cases:]) == each_alone(cases + 300)


def test_case_and_closing_punctuation_make_no_other_question():
    spellings = [str, str.lower, "{}?".format]
    rows = [row | {"prompt": spellings[n % 3](row["prompt"])} for n, row in enumerate(copies(20, 3))]
    assert groups(rows) == each_alone(20)


def test_the_turns_of_a_dialogue_are_one_group_if_their_history_is_cut():
    assert groups([row | {"prompt": row["prompt"][-3:]} for row in dialogues(30, turns=6)]) == each_alone(30)


@pytest.mark.parametrize("cue", ["", "\nAgent:"])
def test_the_turns_of_a_dialogue_are_one_group_if_their_history_is_one_text(cue):
    def transcript(row):
        names = {"user": "Customer", "assistant": "Agent"}
        return "\n".join(f"{names[turn['role']]}: {turn['content']}" for turn in row["prompt"]) + cue

    assert groups([row | {"prompt": transcript(row)} for row in dialogues(30)]) == each_alone(30)


def test_copies_that_differ_in_a_later_turn_are_one_group():
    def copy(case, role, time):
        middle = [assistant(f"One moment, {time}"), {"role": role, "content": f"It is {time}."}]
        return {
            "prompt": [user(f"Q{case}"), *middle],
            "completion": f"A{case}",
            "label": case % 2,
            "case": case,
        }

    assert groups([copy(case, "user", time) for case in range(10) for time in range(15)]) == each_alone(10)
    assert groups([copy(case, "tool", time) for case in range(10) for time in range(40)]) == each_alone(10)


@pytest.mark.parametrize(("count", "turns"), [(50, 3), (3, 40)])
@pytest.mark.parametrize("dress", [list, timed, lambda rows: rows[::2]])
def test_the_turns_of_a_dialogue_are_one_group(count, turns, dress):
    assert groups(dress(dialogues(count, turns=turns))) == each_alone(count)


def test_a_dialogue_may_go_on_from_a_reply_that_was_not_judged():
    rows = [
        row | {"chosen": f"candidate {n}", "rejected": f"other {n}"} for n, row in enumerate(dialogues(20))
    ]
    assert groups(rows) == each_alone(20)


@pytest.mark.parametrize("dress", [list, timed])
@pytest.mark.parametrize("greeting", ["Hello!", "Hello, guest {}!"])
@pytest.mark.parametrize(("greeted", "count"), [(12, 12), (60, 60), (25, 400)])
def test_a_common_opening_or_reply_joins_no_dialogues(greeted, count, greeting, dress):
    rows = []
    for case in range(count):
        opening = [("Hi", greeting.format(case))] * (case < greeted)
        own = dialogue(case, opening=opening, reply="Yes.")
        rows += [row | {"case": -1} if len(own) == 4 and n == 0 else row for n, row in enumerate(own)]
    found = [[case for case in each if case != -1] for each in groups(dress(rows))]
    assert sorted(filter(None, found)) == each_alone(count)


def test_stock_replies_do_not_chain_dialogues_that_open_alike():
    rows, draw = [], random.Random(0)
    for case in range(200):
        own = dialogue(case, opening=[("Hi", "Hello!")])[1:]
        rows += [row | {"rejected": f"Stock reply {draw.randrange(150)}"} for row in own]
    assert groups(rows) == each_alone(200)


@pytest.mark.parametrize("classes", [2, 20])
def test_one_question_about_many_documents_joins_none(classes):
    rows = [
        {"system": f"Document {n}", "prompt": "Which class?", "case": n}
        | {"chosen": f"Class {n % classes}", "rejected": f"Class {(n + 1) % classes}"}
        for n in range(200)
    ]
    assert groups(rows) == each_alone(200)


def test_the_order_of_the_rows_changes_no_group():
    rows = timed(dialogues(20)) + copies(5, 4)
    assert examples(rows).group.tolist() == examples(rows[::-1]).group.tolist()[::-1]


def test_the_keys_that_runs_store_stay():
    prompt = [{"role": "system", "content": "S"}, user("Q"), assistant("A"), user("R")]
    assert np.frombuffer(links_of(Record(prompt, [[assistant("B")]], [])).ties(0), TIE)["key"].tolist() == [
        393790193261220441,
        7823350409549979220,
        3083221780653710320,
        8795853291885076233,
        2824241115804258055,
        5457783854049275371,
    ]


def test_copies_of_trained_rows_are_seen_and_commonplaces_are_not():
    trained = examples(copies(10, 2) + dialogues(30, opening=[("Hi", "Hello!")])).ties()
    again = copies(1, 1)[0] | {"system": "Time: now"}
    other_answers = again | {"system": "Document", "chosen": "new", "rejected": "newer"}
    later_turn = dialogue(3, turns=5, opening=[("Hi", "Hello!")])[-1]
    assert examples([again, later_turn]).seen_in(trained).all()
    assert not examples([other_answers, *dialogue(99, opening=[("Hi", "Hello!")])[1:]]).seen_in(trained).any()


def test_copies_do_not_narrow_an_interval():
    def figures(times):
        data = examples(copies(20, times))
        is_right = [
            each.response[0]["content"] in {f"yes {n}" for n in range(15)} for each in data.conversations
        ]
        return all_pairs(data, np.array(is_right, float)[:, None]).agreement().to_json()

    once, often = figures(1), figures(12)
    assert (often["prompts"], often["comparisons"]) == (20, 240)
    assert often["accuracy_interval"] == pytest.approx(once["accuracy_interval"])


def cases(store):
    return {record.columns["case"] for record in store.records()}


def thumbs(opening, count=200, turns=3):
    """A row for each turn. Each reply names its dialogue."""
    rows = []
    for case in range(count):
        history = [user(opening(case))]
        for turn in range(turns):
            reply = f"<{case}> A{turn}"
            rows.append({"prompt": [*history], "completion": reply, "label": case % 2 == 0})
            history += [assistant(reply), user(f"Q{case}.{turn}")]
    return rows


def judged_dialogues(store):
    records = dict(zip(np.unique(store.record).tolist(), store.records(), strict=True))
    found = set()
    for number, position in store.labels().judgments[["record", "position"]].tolist():
        record = records[number]
        found.add(record.responses[record.labels[position].response][0]["content"].split()[0])
    return found


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("openings", "turns"), [(1, 3), (8, 3), (8, 2)])
def test_no_turn_of_a_held_out_dialogue_trains_however_common_its_opening(openings, turns, seed):
    data = prepare(thumbs(lambda case: f"Help with {case % openings}", turns=turns), seed=seed)
    held, trained = judged_dialogues(data.eval), judged_dialogues(data.train)
    assert (len(held), len(trained), held & trained) == (20, 180, set())
    assert len(data.train) == 180 * turns


def test_a_group_is_on_one_side_in_all_sources():
    rows = timed(dialogues(40))
    data = prepare([rows[::2], rows[1::2]])
    assert len(cases(data.eval)) in (4, 5)
    assert cases(data.train) == set(range(40)) - cases(data.eval)
    assert (len(data.train) + len(data.eval), data.leaked()) == (120, 0)


def test_a_rare_class_is_on_both_sides():
    rows = [{"prompt": f"Q{n}", "completion": "A", "label": n > 2} for n in range(40)]
    for seed in range(10):
        data = prepare(rows, seed=seed)
        assert (set(data.eval.value), set(data.train.value), len(data.eval)) == ({0, 1}, {0, 1}, 4)


def test_what_belongs_with_the_evaluation_data_leaves_the_training_data():
    rows = timed(dialogues(10))
    data = prepare(rows, eval=[rows[0], rows[5] | {"system": "Now"}, dialogue(77)[0]])
    assert (cases(data.train), cases(data.eval), data.leaked()) == (set(range(2, 10)), {0, 1, 77}, 0)
    assert data.counts()["sources"]["<train rows>"]["dropped"] == {"shared with the held-out data": 6}
    with pytest.raises(DataError, match=r"held out.*data\.eval"):
        prepare(rows, eval=rows)


def about(document, number):
    question = f"Question {number} on {document}"
    return {"prompt": question, "chosen": "good", "rejected": "bad", "case": document}


DOCUMENTS = [about(document, number) for number in range(5) for document in range(20)]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Doc ID", lambda n, at: {"doc_id": n if at % 3 else f"{n}.0"}),
        ("meta.doc", lambda n, _: {"meta": {"doc": n}}),
        ("system", lambda n, _: {"system": "A long text. " * 30 + str(n)}),
    ],
)
def test_hold_out_by_keeps_a_columns_values_on_one_side(name, fields):
    data = prepare([row | fields(row["case"], at) for at, row in enumerate(DOCUMENTS)], hold_out_by=name)
    assert (len(cases(data.eval)), len(cases(data.train)), len(data.eval), len(data.train)) == (2, 18, 10, 90)
    assert len(set(data.eval.group)) == 2


@pytest.mark.parametrize("judgment", ["label", "rank"])
def test_a_prompt_that_all_values_share_joins_none_and_does_not_leak(judgment):
    rows = [
        {"prompt": prompt, "completion": f"{n} to {customer}", judgment: n, "case": customer}
        for customer in range(20)
        for prompt in ("Hi", f"Order {customer}?")
        for n in (0, 1)
    ]
    data = prepare(rows, hold_out_by="case")
    assert (len(cases(data.eval)), len(cases(data.train)), data.leaked()) == (2, 18, 0)
    assert "Hi" not in {record.prompt[0]["content"] for record in data.train.records()}


def test_hold_out_by_reaches_into_the_evaluation_data():
    data = prepare(DOCUMENTS, eval=[about(3, 99)], hold_out_by="case")
    assert cases(data.train) == set(range(20)) - {3}


def test_a_column_that_cannot_split_is_an_error():
    with pytest.raises(DataError, match=r"data\.hold_out_by is 'cases'.*'case'"):
        prepare(DOCUMENTS, hold_out_by="cases")
    crossed = [about(0, number) | {"model": model} for number in range(5) for model in range(10)]
    with pytest.raises(DataError, match=r"held out.*data\.hold_out_by"):
        prepare(crossed, hold_out_by="model")
