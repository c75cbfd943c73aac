"""Trailing space and the kind of quotation mark do not reach a hardened model, however the text comes."""

import pytest

import lora_rm
from lora_rm.config.model import ModelSettings
from lora_rm.errors import DataError, ModelError
from lora_rm.text.rendering import Rendered
from lora_rm.text.tokenizer import load_encoder
from tests.data.chats import QUESTION, TEMPLATES, calls, encode, say
from tests.export.plain import PROMPT, merged_scores
from tests.fixtures.make import unpack
from tests.tiny import PAIRS, make_backbone

STRAIGHT, CURLY, CODE = "It's \"'so'\".", "It\u2019s \u201c\u2018so\u2019\u201d.", "`print(\u201cso\u201d)`"
JSON = "{\u201ca\u201d: 1}"
ALIKE = [STRAIGHT, CURLY, STRAIGHT + " ", CURLY + "\n\n", STRAIGHT + "\N{NO-BREAK SPACE}\t"]


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gptoss", "phi3"])
@pytest.mark.parametrize(("given", "reply"), [(CURLY, STRAIGHT), (CODE, CODE), (JSON, JSON), ("", "")])
def test_messages_rendered_text_and_the_saved_template_agree(tmp_path, template, given, reply):
    check_read_as(tmp_path, template, [say("assistant", given + " \n ")], [say("assistant", reply)])


CALL = calls({"town": CURLY}, content=CURLY)
RESULT = say("tool", CURLY, name="forecast", tool_call_id="call00000")


@pytest.mark.parametrize(
    ("template", "ending_in"),
    [
        ("qwen3", lambda answer: [say("assistant", answer, reasoning_content=CURLY)]),
        ("qwen3", lambda answer: [say("assistant", answer, reasoning_content=CODE)]),
        ("qwen3", lambda answer: [say("assistant", f"<think>\n{CURLY}\n</think>\n\n{answer}")]),
        ("qwen3", lambda answer: [say("assistant", CURLY), QUESTION, say("assistant", answer)]),
        ("qwen3", lambda answer: [CALL, RESULT, say("assistant", answer)]),
        ("mistral_large_4", lambda answer: [CALL, RESULT, say("assistant", answer)]),
    ],
)
def test_only_the_last_answer_is_tidied(tmp_path, template, ending_in):
    check_read_as(tmp_path, template, ending_in(CURLY + " "), ending_in(STRAIGHT))


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
@pytest.mark.parametrize(
    "call",
    [CALL, say("assistant", f'<tool_call>\n{{"name": "f", "arguments": {{"a": "{CURLY}"}}}}\n</tool_call>')],
)
def test_straight_quotes_do_not_break_the_json_of_a_call(tmp_path, template, call):
    check_read_as(tmp_path, template, [call], [call])


def check_read_as(folder, template, given, wanted):
    """On each path, tidying reads `given` as a model without it reads `wanted`."""
    backbone = make_backbone(folder, max_position_embeddings=2048)
    settings = ModelSettings(name=str(backbone), chat_template=str(TEMPLATES / f"{template}.jinja"))
    encoder, untidy = load_encoder(settings, tidies=True), load_encoder(settings)
    expected, text = encode(untidy, [QUESTION], wanted)
    as_written = encode(untidy, [QUESTION], given)[1]

    assert (as_written == text) == (given == wanted)
    assert encode(encoder, [QUESTION], given)[1] == text
    assert encoder.tokenizer.apply_chat_template([QUESTION, *given], tokenize=False) == text
    assert encoder.encode_rendered([Rendered(as_written)])[0].ids.tolist() == expected.ids.tolist()


@pytest.mark.slow
def test_a_run_and_its_merge_give_one_reward(backbone, tmp_path):
    run = lora_rm.train(
        model=str(backbone), data=PAIRS, output=tmp_path / "run", settings={"model.quantization": "none"}
    )
    merged = lora_rm.merge_adapters(run, tmp_path / "merged", dtype="float32").folder
    plain, other = lora_rm.load(run).score(PROMPT, [STRAIGHT, "No."])
    assert plain != pytest.approx(other, abs=1e-3)
    assert "straightens its quotation marks" in (merged / "README.md").read_text()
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


@pytest.mark.parametrize(("version", "reads_it"), [("v6", True), ("v7", False)])
@pytest.mark.parametrize("name", ["run", "merged"])
def test_inspect_reads_as_the_stored_model_does(version, reads_it, name, tmp_path):
    rows = [{"prompt": "Q", "chosen": STRAIGHT, "rejected": CURLY}, *PAIRS[:2]]
    found = lora_rm.inspect(rows, model=unpack(version, tmp_path) / name)
    assert ("identical after encoding" not in repr(found)) == reads_it


def test_pairs_that_differ_only_in_trifles_name_the_setting(backbone, caplog):
    pair = {"prompt": "Q", "chosen": STRAIGHT, "rejected": CURLY}
    with pytest.raises(DataError, match=r"train\.hardening=false"):
        lora_rm.load_data(backbone, [pair])
    lora_rm.load_data(backbone, [pair, *PAIRS])
    assert "dropped 1 comparisons" in caplog.text
    assert "train.hardening=false" in caplog.text
    assert (
        len(lora_rm.load_data(backbone, [pair], settings={"train.hardening": False}).train.comparisons) == 1
    )


@pytest.mark.slow
def test_opposite_labels_on_trifles_name_the_setting(backbone, tmp_path, caplog):
    rows = [
        {"prompt": f"Q{index}", "response": text, "label": text == CURLY}
        for index in range(6)
        for text in (STRAIGHT, CURLY)
    ]
    lora_rm.train(model=str(backbone), data=rows, output=tmp_path / "run")
    [warning] = [
        each for each in caplog.messages if "6 pairs with different labels cannot be told apart" in each
    ]
    assert "train.hardening=false" in warning


@pytest.mark.slow
def test_the_error_for_mixed_models_gives_a_step_that_works(tmp_path):
    old = unpack("v6", tmp_path) / "run"
    upgrade = {"train.start_from": str(old), "train.epochs": 0}
    first, second = (lora_rm.train(output=tmp_path / name, settings=upgrade) for name in "ab")
    with pytest.raises(ModelError, match=r"curly quotes.*train\.start_from=RUN train\.epochs=0"):
        lora_rm.load([old, first])
    with pytest.raises(ModelError, match=r"curly quotes.*train\.start_from=RUN train\.epochs=0"):
        lora_rm.merge_adapters([old, first], tmp_path / "mean")
    mean = lora_rm.merge_adapters([first, second], tmp_path / "mean").folder
    for model in (mean, [first, second]):
        straight, curly = lora_rm.load(model).score(PROMPT, [STRAIGHT, CURLY])
        assert straight == pytest.approx(curly, abs=1e-5)


def test_without_hardening_a_hardened_model_reads_trifles_again(tmp_path):
    merged = unpack("v7", tmp_path) / "merged"
    pair = {"prompt": "Q", "chosen": STRAIGHT, "rejected": CURLY}
    assert len(lora_rm.load_data(merged, [pair], settings={"train.hardening": False}).train.comparisons) == 1


@pytest.mark.slow
def test_a_run_that_was_hardened_without_tidying_can_be_resumed(backbone, tmp_path, monkeypatch):
    rows = [each | {"chosen": CURLY + each["chosen"]} for each in PAIRS]
    call = {"model": str(backbone), "data": rows, "output": tmp_path / "run"}
    with monkeypatch.context() as patch:
        patch.setattr("lora_rm.training.preparation._tidies", lambda *_: False)
        first = lora_rm.train(**call)
    assert lora_rm.train(**call, resume=True).summary["steps"] == first.summary["steps"]
