"""White space after a response does not reach a newly trained model, however the text comes."""

import pytest

import lora_rm
from lora_rm.config.model import ModelSettings
from lora_rm.text.rendering import Rendered
from lora_rm.text.tokenizer import load_encoder
from tests.data.chats import QUESTION, TEMPLATES, encode, say
from tests.export.plain import PROMPT, merged_scores
from tests.fixtures.make import unpack
from tests.tiny import PAIRS, make_backbone

SPACED = ["Yes.", "Yes. ", "Yes.\n\n", "Yes.\N{NO-BREAK SPACE}\t"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gptoss", "phi3"])
@pytest.mark.parametrize("reply", ["Yes.", ""])
def test_messages_rendered_text_and_the_saved_template_agree(tmp_path, template, reply):
    backbone = make_backbone(tmp_path, max_position_embeddings=2048)
    settings = ModelSettings(name=str(backbone), chat_template=str(TEMPLATES / f"{template}.jinja"))
    encoder, untrimmed = load_encoder(settings, to_train=True), load_encoder(settings)
    expected, text = encode(untrimmed, [QUESTION], [say("assistant", reply)])
    spaced = say("assistant", reply + " \n ")
    as_written = encode(untrimmed, [QUESTION], [spaced])[1]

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
    plain, other = lora_rm.load(run).score(PROMPT, ["Yes.", "No."])
    assert plain != pytest.approx(other, abs=1e-3)
    for rewards in (
        lora_rm.load(run).score(PROMPT, SPACED),
        lora_rm.load(merged).score(PROMPT, SPACED),
        merged_scores(merged, SPACED),
    ):
        assert list(rewards) == pytest.approx([plain] * len(SPACED), abs=1e-4)


@pytest.mark.parametrize("name", ["run", "merged"])
def test_a_stored_model_that_was_trained_with_the_space_still_reads_it(name, tmp_path):
    encoder = lora_rm.load(unpack("v4", tmp_path) / name).encoder
    assert "Yes. " in encode(encoder, [QUESTION], [say("assistant", "Yes. ")])[1]
