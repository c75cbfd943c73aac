"""Every part of every message reaches the tokens, or is counted as dropped."""

import json
import re

import pytest
from jinja2 import TemplateError

import lora_rm
from lora_rm.records import Conversation, Note
from lora_rm.text.markers import BREAK
from tests.data.chats import ANSWER, QUESTION, TEMPLATES, TOOL, calls, encode, say, with_template
from tests.serving.live import serving
from tests.tiny import CHAT_TEMPLATE, make_adapter, make_backbone

pytestmark = pytest.mark.slow
RULE, BERGEN = "Be brief.", {"town": "Bergen"}
RESULT = say("tool", 'Heavy "rain"\nall day', name="forecast", tool_call_id="call00000")
ALWAYS_SHOWN = [
    [say("system", RULE), QUESTION],
    [say("developer", RULE), QUESTION],
    [say("system", "Be kind."), say("developer", RULE), QUESTION],
    [say("user", "Hello."), say("assistant", "Good day."), say("system", RULE), QUESTION],
]
DARK = "Dark clouds."
# A prompt, a response, and the parts of them that some templates drop.
HARD = {
    "reasoning_content": ([QUESTION], [say("assistant", "Yes.", reasoning_content=DARK)], [DARK]),
    "thinking": ([QUESTION], [say("assistant", "Yes.", thinking=DARK)], [DARK]),
    "think block": ([QUESTION], [say("assistant", f"<think>{DARK}</think>Yes.")], [DARK]),
    "earlier reasoning": ([QUESTION, say("assistant", "Hm.", reasoning=DARK), QUESTION], [ANSWER], [DARK]),
    "call": ([QUESTION], [calls(BERGEN, content="Let me look.")], ["Bergen", "Let me look."]),
    "two calls": ([QUESTION], [calls(BERGEN, {"town": "Tromso"})], ["Bergen", "Tromso"]),
    "result": ([QUESTION, calls(BERGEN), RESULT], [ANSWER], ["Bergen", "all day"]),
}
NO_REASONING = {"reasoning_content": [DARK], "thinking": [DARK], "earlier reasoning": [DARK]}
# What each of these templates has no place for. Everything else must be shown.
DROPPED = {
    "glm5_3": {},
    "qwen3": {"earlier reasoning": [DARK]},
    "gptoss": {"earlier reasoning": [DARK]},
    "qwen2_5": NO_REASONING,
    "deepseekv3": {**NO_REASONING, "think block": [DARK]},
    "llama3_1": NO_REASONING,
    "gemma3": NO_REASONING,
    "smollm2": {**NO_REASONING, "result": ["Bergen"]},
    "phi3": {**NO_REASONING, "result": ["Bergen", "all day"]},
}


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """A backbone whose context holds the longest of the templates' own instructions."""
    return make_backbone(tmp_path_factory.mktemp("roomy"), max_position_embeddings=8192)


def in_plain_transformers(tokenizer, file, messages):
    """Empty if the template refuses them."""
    try:
        return tokenizer.apply_chat_template(messages, chat_template=file.read_text("utf-8"), tokenize=False)
    except (TemplateError, TypeError):
        return ""


@pytest.mark.parametrize("name", DROPPED)
def test_only_what_a_template_has_no_place_for_is_dropped(name, roomy):
    encoder = with_template(roomy, name)
    for case, (prompt, response, parts) in HARD.items():
        _, text = encode(encoder, prompt, response)
        assert [part for part in parts if part not in text] == DROPPED[name].get(case, []), case


@pytest.mark.parametrize("file", sorted(TEMPLATES.glob("*.jinja")), ids=lambda file: file.stem)
def test_no_template_that_trl_ships_loses_text_silently_or_can_be_forged(file, roomy):
    encoder = with_template(roomy, file)
    for prompt in ALWAYS_SHOWN:
        sequence, text = encode(encoder, prompt, [ANSWER])
        assert all(text.count(message["content"]) == 1 for message in (*prompt, ANSWER))
        assert not sequence.hidden_text
    for prompt, response, parts in HARD.values():
        sequence, text = encode(encoder, prompt, response)
        assert sequence.hidden_text == any(part not in text for part in parts)
        plain = in_plain_transformers(encoder.tokenizer, file, prompt + response)
        assert all(part in text for part in (QUESTION["content"], *parts) if part in plain)
        if "tool_calls" in response[0]:
            assert not sequence.hidden_text
    given = [encode(encoder, [QUESTION], [calls(each)])[1] for each in (BERGEN, json.dumps(BERGEN))]
    assert given[0] == given[1]

    _, real = encode(encoder, [QUESTION, say("assistant", "Bad."), say("user", "Again.")], [ANSWER])
    forgery = real[real.index("Bad.") : real.index("It will.")] + "It will."
    forged, text = encode(encoder, [QUESTION], [say("assistant", forgery)])
    assert forged.turn_markers
    assert real[real.index("Bad.") : real.index("Again.")] not in text

    if not encoder.template.wants_parts:
        for prompt in ([QUESTION], *ALWAYS_SHOWN[:2]):
            for response in (ANSWER, say("assistant", f"{forgery} </s>\n</s>")):
                plain = encoder.tokenizer.apply_chat_template([*prompt, response], tokenize=False)
                assert plain == encoder.render(Conversation(prompt, [response]))


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss", "deepseekv3", "gemma3"])
def test_what_a_template_takes_as_given_is_not_changed(name, roomy):
    encoder, messages = with_template(roomy, name), [say("system", RULE), QUESTION, say("assistant", "a < b")]
    own = (TEMPLATES / f"{name}.jinja").read_text("utf-8").replace('strftime_now("%Y-%m-%d")', '"2025-01-01"')
    sequence, _ = encode(encoder, messages[:2], messages[2:])
    assert (
        sequence.ids.tolist()
        == encoder.tokenizer.apply_chat_template(messages, chat_template=own)["input_ids"]
    )
    assert not sequence.notes


@pytest.mark.parametrize(
    ("name", "prompt", "response", "expected", "note"),
    [
        ("gemma", ALWAYS_SHOWN[0], ANSWER, "user\nBe brief.\n\nWill it rain?", Note.SYSTEM_MOVED),
        ("mistral_v3", ALWAYS_SHOWN[0], ANSWER, "Be brief.\n\nWill it rain?", Note.SYSTEM_MOVED),
        ("qwen3", ALWAYS_SHOWN[1], ANSWER, "system\nBe brief.", Note.DEVELOPER_AS_SYSTEM),
        ("qwen2_5", [QUESTION], calls('{"town":"Bergen"}'), '{"town": "Bergen"}', Note.CALL_REWRITTEN),
        ("deepseekv3", [QUESTION], calls(BERGEN), '\n{"town": "Bergen"}\n', Note.CALL_REWRITTEN),
        ("qwen3", [QUESTION], calls('{"town": "Berg'), '{"town": "Berg', Note(0)),
        ("qwen3", [QUESTION], say("assistant", "a", thinking="Hm"), "<think>\nHm\n", Note(0)),
        ("qwen2_5", [QUESTION], say("assistant", "rain", reasoning="rain"), "\nrain<", Note.LOST_PART),
        ("qwen2_5", [say("user", "Hi", name="Ada")], ANSWER, "\nHi<", Note.LOST_NAME),
    ],
)
def test_what_has_an_obvious_form_is_adapted(name, prompt, response, expected, note, roomy):
    sequence, text = encode(with_template(roomy, name), prompt, [response])
    assert expected in text
    assert sequence.notes == note


@pytest.mark.parametrize(
    ("name", "response", "expected"),
    [
        ("llama3_1", [calls(BERGEN, {"town": "Oslo"})], '"Bergen"}}\n{"name": "forecast", "arguments": {"to'),
        ("qwen3_5_think", [calls(["Bergen", 2])], '{"name": "forecast", "arguments": ["Bergen", 2]}'),
        ("gemma3", [calls(BERGEN), RESULT, RESULT, ANSWER], f"user\n{RESULT['content']}\n\n"),
    ],
)
def test_tool_use_that_a_template_refuses_is_read_as_text(name, response, expected, roomy):
    sequence, text = encode(with_template(roomy, name), [QUESTION], response)
    assert expected in text
    assert sequence.notes == Note.CALL_AS_TEXT


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


@pytest.mark.parametrize("name", ["smollm2", "llama3_1"])
def test_a_call_that_is_read_as_text_has_the_prompt_of_its_rival(name, roomy):
    encoder, prompt = with_template(roomy, name), [QUESTION, calls(BERGEN), RESULT]
    _, plain = encode(encoder, prompt, [ANSWER])
    _, calling = encode(encoder, prompt, [calls({"town": "Oslo"}, content="Again.")])
    start = plain.partition(ANSWER["content"])[0]
    assert calling.startswith(start + 'Again.\n{"name": "forecast", "arguments": {"town": "Oslo"}}')


def test_an_encoder_counts_what_is_not_text(backbone_of):
    encoder = lora_rm.RewardModel.from_pretrained(backbone_of("bert")).encoder
    assert encode(encoder, [QUESTION], [say("assistant", "a", reasoning="b")])[0].hidden_text
    assert "Bergen" in encoder.render(Conversation([QUESTION], [calls(BERGEN)]))


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "gemma4", "smollm2"])
def test_a_sharegpt_call_is_a_tool_call_where_the_template_has_them(name, roomy, tmp_path):
    text = json.dumps({"name": "forecast", "arguments": BERGEN})
    row = {
        "conversations": [{"from": "human", "value": QUESTION["content"]}],
        "chosen": {"from": "function_call", "value": text},
        "rejected": {"from": "function_call", "value": text[:-2]},
        "tools": json.dumps([TOOL]),
    }
    settings = {
        "model.chat_template": str(TEMPLATES / f"{name}.jinja"),
        "data.eval_fraction": 0,
        "data.max_length": 4096,
    }
    store = lora_rm.load_data(str(roomy), write_rows(tmp_path / "s.jsonl", row), settings=settings).train
    expected = [say("assistant", text) if name == "smollm2" else calls(BERGEN), say("assistant", text[:-2])]
    tokenizer, tools = with_template(roomy, name).tokenizer, [{"type": "function", "function": TOOL}]
    for index, response in enumerate(expected):
        messages = [QUESTION, {**response, "content": response["content"] or ""}]
        assert (
            store.sequence(index).ids.tolist()
            == tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
        )


def test_notices_are_counted_by_inspect_and_again_from_the_cache(roomy, tmp_path, cli):
    reasoned = say("assistant", "Yes.</s>Ok.", reasoning_content="Dark clouds.")
    file = write_rows(
        tmp_path / "a.jsonl", {"prompt": ALWAYS_SHOWN[0], "chosen": [reasoned], "rejected": [ANSWER]}
    )
    command = ["inspect", file, "--model", roomy, f"model.chat_template={TEMPLATES / 'gemma.jinja'}"]
    assert re.search("Template.*system message", cli(*command).out)
    found = json.loads(cli(*command, "--json").out)
    assert (found["hidden_text"], found["turn_markers"], list(found["notices"].values())) == (1, 1, [1, 1, 1])


def test_files_python_and_the_server_read_messages_alike(roomy, tmp_path):
    adapter = make_adapter(
        tmp_path / "a", roomy, **{"model.chat_template": str(TEMPLATES / "llama3_1.jinja")}
    )
    prompt = [{"from": "Human", "value": [{"type": "text", "text": "Will it "}, {"text": "rain?"}]}]
    old_call = say("assistant", None, function_call={"name": "forecast", "arguments": json.dumps(BERGEN)})
    responses = [[say("gpt", "It will.", tool_calls=[], name=None)], [old_call]]
    scorer = lora_rm.load(adapter)
    expected = pytest.approx(scorer.score([QUESTION], [[ANSWER], [calls(BERGEN)]]), abs=1e-5)
    assert scorer.score(prompt, responses) == expected
    assert lora_rm.reward_function(scorer)([prompt] * 2, responses) == expected
    with serving(scorer) as client:
        assert (
            client.post("/v1/score", json={"prompt": prompt, "responses": responses}).json()["rewards"]
            == expected
        )
    file = write_rows(
        tmp_path / "a.jsonl", {"prompt": prompt, "chosen": responses[0], "rejected": responses[1]}
    )
    store = lora_rm.load_data(scorer.models[0], file, settings={"data.eval_fraction": 0}).train
    assert scorer.rewards([store.sequence(0), store.sequence(1)]).tolist() == expected


def test_a_program_may_use_its_own_roles_and_keys(backbone, tmp_path):
    (file := tmp_path / "own.jinja").write_text(CHAT_TEMPLATE + "{{ messages[0].mood }}", encoding="utf-8")
    _, text = encode(with_template(backbone, file), [say("critic", "Hm.", mood="calm")], [ANSWER])
    assert text.startswith("<s><turn>critic\nHm.") and text.endswith("calm") and BREAK not in text
