"""`score --explain`: how much each sentence adds to the reward."""

import json
import re
import sys

import pytest
from rich.console import Console

import lora_rm
from lora_rm.records import Conversation, as_messages, text_of
from lora_rm.scoring.explanation import MOST_CHARACTERS, MOST_PARTS, explain, split_sentences
from tests.export.plain import PROMPT, merged_scores

WEIGHTS = {"Paris": 2.0, "sorry": -1.5, "maybe": -0.25}
SENTENCES = ["The sky is blue. ", "No idea!\n\n", "Ask someone else."]
WITHOUT = [
    "No idea!\n\nAsk someone else.",
    "The sky is blue.\n\nAsk someone else.",
    "The sky is blue. No idea!",
]


def explained(response, asked=None):
    """By a scorer that adds up the weights of words, so that a sentence's effect is that of its own."""

    def score(conversations):
        texts = [text_of(each.response) for each in conversations]
        (asked if asked is not None else []).extend(texts)
        return [7 + sum(weight * text.count(word) for word, weight in WEIGHTS.items()) for text in texts]

    conversation = Conversation(as_messages("Q", "user"), as_messages(response, "assistant"))
    return [(each["text"], each["effect"]) for each in explain([conversation] * 2, score)[1]]


@pytest.mark.parametrize(
    "sentences",
    [
        ["One. ", "two?! ", '"Three." ', "Pi is 3.14, e.g. for Dr. J. Smith...  ", "Done.\n"],
        ["\n Steps:\n\n", "1. Mix it.\n", "  2. Bake. ", "It takes 20. ", "So do I. ", "Yes"],
        ["你好。", "再见\uff01", "好"],
        ["def f():\r\n", "    return 1\n"],
        [],
    ],
)
def test_sentences(sentences):
    assert split_sentences("".join(sentences)) == sentences


def test_effects_are_the_known_weights():
    expected = [("I am sorry. ", -1.5), ("It is Paris, maybe.\n", 1.75), ("Bye. ", 0), ("Paris, Paris!", 4)]
    assert explained("".join(text for text, _ in expected)) == expected
    assert (explained("Paris"), explained(""), explained(" \n")) == ([("Paris", 2)], [], [])


def test_only_the_assistants_text_is_left_out():
    turns = [
        ("assistant", "Paris. So sorry."),
        ("user", "Paris? Why?"),
        ("assistant", ""),
        ("assistant", "maybe"),
    ]
    found = explained([{"role": role, "content": text} for role, text in turns])
    assert found == [("Paris. ", 2), ("So sorry.", -1.5), ("maybe", -0.25)]


@pytest.mark.parametrize(("count", "parts"), [(100, MOST_PARTS), (500, 5), (20_000, 2)])
def test_the_cost_of_a_long_response_is_capped(count, parts):
    text, asked = "Nothing here. " * (count // 2) + "Paris. " + "No more. " * (count // 2), []
    found = explained(text, asked)
    assert (len(found), "".join(part for part, _ in found)) == (parts, text)
    assert all(effect == 2 * ("Paris" in part) for part, effect in found)
    assert sum(map(len, asked[1 : len(asked) // 2])) <= max(MOST_CHARACTERS, len(text))


@pytest.fixture(scope="module")
def scorer(adapter):
    return lora_rm.load(adapter)


def test_effects_match_plain_transformers_and_share_their_tokens(adapter, scorer, tmp_path, monkeypatch):
    merged = lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32", verify=False).folder
    whole, *shorter = merged_scores(merged, ["".join(SENTENCES), *WITHOUT])
    batches, outputs = [], scorer.models[0].outputs
    monkeypatch.setattr(scorer.models[0], "outputs", lambda batch: batches.append(batch) or outputs(batch))
    rows = [{"prompt": PROMPT, "response": "".join(SENTENCES)}]
    for normalize, deviation in ((False, 1), (True, 0.5)):
        [row] = lora_rm.score(scorer, rows, explain=True, normalize=normalize)
        assert row["explanation"] == [
            {"text": text, "effect": pytest.approx((whole - reward) / deviation, abs=1e-4)}
            for text, reward in zip(SENTENCES, shorter, strict=True)
        ]
    assert batches[1].tokens < 0.7 * sum(len(each.ids) for each in batches[1].sequences)


def test_text_past_the_limit_has_no_effect(adapter):
    rows = [{"prompt": "Hi", "response": "The sky is blue. " * 12}]
    [row] = lora_rm.score(adapter, rows, explain=True, settings={"data.max_length": 24})
    assert (row["truncated"], row["explanation"][-1]["effect"]) == (True, 0)


def test_a_terminal_gets_shaded_text_and_a_pipe_gets_json(cli, adapter, monkeypatch):
    command = (
        "score",
        adapter,
        "--prompt=Hi",
        "--response=One [/b]. Two\x1b[2J.",
        "--response=No.",
        "--explain",
    )
    piped = json.loads(cli(*command).out)
    assert [len(each) for each in piped["explanation"]] == [2, 1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("lora_rm.cli.score.stdout", Console(force_terminal=True, color_system="truecolor"))
    shown = cli(*command).out
    assert all(f"{each['effect']:+.3f}" in shown for own in piped["explanation"] for each in own)
    assert all(text in shown for text in ("One [/b].", r"Two\x1b[2J.", "48;2;"))
    assert json.loads(cli(*command, "--json").out) == piped


def test_a_stopped_command_keeps_its_explanations(cli, adapter, tmp_path):
    rows = "".join(json.dumps({"prompt": "Q", "responses": [f"A {n}. B.", "C."]}) + "\n" for n in range(4))
    command = ("score", adapter, "--data", "-", "--explain", "--output", tmp_path / "a.jsonl")
    assert re.search(r"\b3 rows.*saved", cli(*command, stdin=rows + "{\n").err)
    assert re.search("Continuing.* 3 rows", cli(*command, stdin=rows).err)
    assert (tmp_path / "a.jsonl").read_text("utf-8") == cli(*command[:-2], stdin=rows).out
