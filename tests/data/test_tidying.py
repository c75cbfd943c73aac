"""Trailing space and the kind of quotation mark do not reach a hardened model, however the text comes."""

import pytest

import lora_rm
from lora_rm.config.model import ModelSettings
from lora_rm.text.rendering import Rendered
from lora_rm.text.tokenizer import load_encoder
from tests.data.chats import QUESTION, TEMPLATES, encode, say
from tests.export.plain import PROMPT, merged_scores
from tests.fixtures.make import unpack
from tests.tiny import PAIRS, make_backbone

STRAIGHT, CURLY, CODE = "It's \"'so'\".", "It\u2019s \u201c\u2018so\u2019\u201d.", "`print(\u201cso\u201d)`"
ALIKE = [STRAIGHT, CURLY, STRAIGHT + " ", CURLY + "\n\n", STRAIGHT + "\N{NO-BREAK SPACE}\t"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gptoss", "phi3"])
@pytest.mark.parametrize(("given", "reply"), [(CURLY, STRAIGHT), (CODE, CODE), ("", "")])
def test_messages_rendered_text_and_the_saved_template_agree(tmp_path, template, given, reply):
    backbone = make_backbone(tmp_path, max_position_embeddings=2048)
    settings = ModelSettings(name=str(backbone), chat_template=str(TEMPLATES / f"{template}.jinja"))
    encoder, untidy = load_encoder(settings, tidies=True), load_encoder(settings)
    expected, text = encode(untidy, [QUESTION], [say("assistant", reply)])
    spaced = say("assistant", given + " \n ")
    as_written = encode(untidy, [QUESTION], [spaced])[1]

    assert as_written != text
    assert encode(encoder, [QUESTION], [spaced])[1] == text
    assert encoder.tokenizer.apply_chat_template([QUESTION, spaced], tokenize=False) == text
    assert encoder.encode_rendered([Rendered(as_written)])[0].ids.tolist() == expected.ids.tolist()


@pytest.mark.slow
def test_a_run_and_its_merge_give_one_reward(backbone, tmp_path):
    run = lora_rm.train(
        model=str(backbone), data=PAIRS, output=tmp_path / "run", settings={"model.quantization": "none"}
    )
    merged = lora_rm.merge_adapters(run, tmp_path / "merged", dtype="float32").folder
    plain, other = lora_rm.load(run).score(PROMPT, [STRAIGHT, "No."])
    assert plain != pytest.approx(other, abs=1e-3)
    for rewards in (
        lora_rm.load(run).score(PROMPT, ALIKE),
        lora_rm.load(merged).score(PROMPT, ALIKE),
        merged_scores(merged, ALIKE),
    ):
        assert list(rewards) == pytest.approx([plain] * len(ALIKE), abs=1e-4)


def test_without_hardening_the_text_is_read_as_it_is(backbone):
    encoder = lora_rm.RewardModel.from_pretrained(str(backbone), settings={"train.hardening": False}).encoder
    assert CURLY + " " in encode(encoder, [QUESTION], [say("assistant", CURLY + " ")])[1]


@pytest.mark.parametrize("name", ["run", "merged"])
def test_a_stored_model_that_was_trained_with_the_space_still_reads_it(name, tmp_path):
    encoder = lora_rm.load(unpack("v4", tmp_path) / name).encoder
    assert "Yes. " in encode(encoder, [QUESTION], [say("assistant", "Yes. ")])[1]
