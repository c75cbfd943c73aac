import json
import shutil

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_rm.config.model import ModelSettings
from lora_rm.errors import DataError, ModelError
from lora_rm.records import Conversation, as_messages
from lora_rm.text.encoding import common_prefix, cut
from lora_rm.text.rendering import Rendered
from lora_rm.text.tokenizer import load_encoder
from tests.tiny import CHAT_TEMPLATE


def chat(prompt, response, **options):
    return Conversation(as_messages(prompt, "user"), as_messages(response, "assistant"), options)


def encoder_for(folder, tmp_path=None, template=None):
    if template:
        (tmp_path / "template.jinja").write_text(template, encoding="utf-8")
        template = str(tmp_path / "template.jinja")
    return load_encoder(ModelSettings(name=str(folder), chat_template=template))


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 200), st.integers(2, 200), st.integers(8, 128))
def test_the_cut_follows_its_rule(prompt, response, limit):
    ids = np.arange(prompt + response, dtype=np.int32)
    short, start = cut(ids, prompt, limit, keep_first=1, keep_last=2)
    assert len(short) <= limit
    assert (short[0], *short[-2:]) == (0, *ids[-2:])
    assert (np.diff(short) > 0).all()
    assert (short[:start] < prompt).all() and short[start] == prompt
    assert short[start - 1] == prompt - 1
    assert start >= min(prompt, limit // 2)
    if len(short) - start < response:
        assert len(short) == limit and start <= limit // 2
    assert len(short) > min(len(ids), limit) - max(1, limit // 8)


def test_cut_siblings_share_their_prompt_and_ignore_each_other(backbone):
    encoder = encoder_for(backbone)
    siblings = [chat("The sky is blue. " * 60, response) for response in ("No.", "No idea.", "sea " * 300)]
    together = encoder.encode(siblings, 128)
    assert all(sequence.truncated for sequence in together)
    assert common_prefix(together[0].ids, together[1].ids) >= together[0].response_start > 64
    for conversation, sequence in zip(siblings, together, strict=True):
        assert encoder.encode([conversation], 128)[0].ids.tolist() == sequence.ids.tolist()
        assert sequence.ids[-1] == encoder.tokenizer.eos_token_id


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt"])
def test_a_saved_tokenizer_encodes_alike_and_never_ends_on_padding(architecture, backbone_of, tmp_path):
    encoder = encoder_for(backbone_of(architecture))
    encoder.tokenizer.save_pretrained(tmp_path)
    plain = transformers.AutoTokenizer.from_pretrained(tmp_path)
    conversation = chat("Is the sky blue?", "The sky is blue.")
    [sequence] = encoder.encode([conversation])
    messages = conversation.prompt + conversation.response
    assert sequence.ids.tolist() == plain.apply_chat_template(messages)["input_ids"]
    assert plain.decode(sequence.ids[sequence.response_start :]).strip() == "The sky is blue.</s>"
    assert plain.pad_token_id not in (None, sequence.ids[-1])
    assert len(plain) == len(transformers.AutoTokenizer.from_pretrained(backbone_of(architecture)))


def test_encoders_read_a_text_pair(backbone_of):
    encoder = encoder_for(backbone_of("bert"))
    [sequence] = encoder.encode([chat("Is it?", "No idea.")])
    expected = encoder.tokenizer("Is it?", "No idea.")
    assert sequence.ids.tolist() == expected["input_ids"]
    assert sequence.response_start == expected["token_type_ids"].index(1)
    assert encoder_for(backbone_of("roberta")).context_length == 510


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("ending", ["", "</s>", "</s><pad><pad>", "</s></s>"])
def test_generated_text_gets_its_ends_back(architecture, ending, backbone_of):
    encoder = encoder_for(backbone_of(architecture))
    conversation = chat("Is it?", "No idea.")
    [expected] = encoder.encode([conversation])
    rendered = encoder.render(conversation)
    generated = rendered.removeprefix("<s>").rpartition("</s>")[0] + ending
    for sequence in encoder.encode_rendered([Rendered(rendered), Rendered(generated)]):
        assert sequence.ids.tolist() == expected.ids.tolist()
        assert sequence.response_start == expected.response_start


def test_the_date_is_pinned(backbone, tmp_path):
    encoder = encoder_for(backbone, tmp_path, "{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    assert encoder.render(chat("a", "b")).startswith("01 Jan 2025")
    with pytest.raises(ModelError, match="date"):
        encoder_for(backbone, tmp_path, "{% set f = '%Y' %}{{ strftime_now(f) }}" + CHAT_TEMPLATE)


def test_text_that_the_template_deletes_is_flagged(backbone, tmp_path):
    template = CHAT_TEMPLATE.replace("m['content']", "m['content'].split('</think>')[-1].strip()")
    encoded = encoder_for(backbone, tmp_path, template).encode([chat("a", " b\n"), chat("a", "hm</think>b")])
    assert [sequence.hidden_text for sequence in encoded] == [False, True]


def test_template_variables_reach_the_template(backbone, tmp_path):
    encoder = encoder_for(backbone, tmp_path, "{{ mood }}{{ tools | length if tools }}" + CHAT_TEMPLATE)
    assert encoder.render(chat("a", "b", mood="calm", tools=[{"name": "f"}])).startswith("calm1<s>")
    assert encoder.fingerprint() != encoder_for(backbone).fingerprint()


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        (chat("a", "half \ud83d"), "half.*character"),
        (chat("a", "b", chat_template="{{ 1 }}"), "remove 'chat_template'"),
        (chat("a", [{"role": "assistant"}]), "without text"),
        (chat("a", [{"role": "assistant", "content": {}}]), "'response'.*text"),
        (chat("a", [{"role": "assistant", "tool_calls": ["f()"]}]), r"tool calls.*f\(\)"),
        (chat("a", "b", tools=["f"]), "JSON schemas"),
    ],
)
def test_bad_conversations_are_named(conversation, message, backbone):
    with pytest.raises(DataError, match=message):
        encoder_for(backbone).encode([conversation])


THINKING = CHAT_TEMPLATE.replace(
    "m['content']", "('<think></think>' if loop.last and m.role != 'user' else '') + m.content"
)
TWO_ENDS = (
    CHAT_TEMPLATE.replace("eos_token", "'<|endoftext|>\\n'")
    + "{{ '' if add_generation_prompt else eos_token }}"
)


@pytest.mark.parametrize(
    ("template", "generated", "closing"),
    [
        (THINKING, "<think>Hm.</think>No.</s></s>", "</s>"),
        (TWO_ENDS, "No.<|endoftext|>", "<|endoftext|>\n</s>"),
    ],
    ids=["like Qwen3", "like Phi-3"],
)
def test_generated_text_is_closed_once_whatever_the_template_adds(
    template, generated, closing, backbone, tmp_path
):
    encoder = encoder_for(backbone, tmp_path, template)
    prompt = encoder.tokenizer.apply_chat_template(
        as_messages("Is it?", "user"), tokenize=False, add_generation_prompt=True
    )
    [sequence] = encoder.encode_rendered([Rendered(prompt + generated, prompt)])
    assert encoder.tokenizer.decode(sequence.ids[: sequence.response_start]) == prompt
    assert encoder.tokenizer.decode(sequence.ids).endswith("No." + closing)


@pytest.mark.parametrize(
    ("file", "changes"),
    [("config.json", {"hidden_size": "wide"}), ("tokenizer.json", {"model": {"type": "?"}})],
)
def test_a_damaged_file_is_a_model_error(file, changes, backbone, tmp_path):
    path = shutil.copytree(backbone, tmp_path / "damaged") / file
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")
    with pytest.raises(ModelError, match="Cannot load"):
        encoder_for(path.parent)
