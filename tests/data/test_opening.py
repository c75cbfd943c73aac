"""With `model.pooling=next_turn`, every way to the tokens ends in the same opening."""

import pytest

from lora_rm.config.data import DataSettings
from lora_rm.config.model import ModelSettings
from lora_rm.data.store import prepare_data
from lora_rm.errors import ConfigError
from lora_rm.records import Conversation
from lora_rm.text.rendering import Rendered
from lora_rm.text.tokenizer import load_encoder
from tests.data.chats import ANSWER, QUESTION, TEMPLATES, calls, encode, say
from tests.tiny import PAIRS, make_backbone, make_tokenizer

CHATML = "<|im_start|>user\n"
FAMILIES = {
    "qwen2_5": (["<|im_start|>", "<|im_end|>"], CHATML),
    "qwen3": (["<|im_start|>", "<|im_end|>"], CHATML),
    "gemma3": (["<start_of_turn>", "<end_of_turn>"], "<start_of_turn>user\n"),
    "llama3_1": (
        ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
        "<|start_header_id|>user<|end_header_id|>\n\n",
    ),
}


def encoder_of(folder, **settings):
    return load_encoder(ModelSettings(name=str(folder), **settings))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """A backbone with a real template and its special tokens, and the opening that it should get."""
    folder, tokenizer = make_backbone(tmp_path_factory.mktemp("family")), make_tokenizer()
    tokens, opening = FAMILIES[request.param]
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = (TEMPLATES / f"{request.param}.jinja").read_text("utf-8")
    tokenizer.save_pretrained(folder)
    return folder, opening


@pytest.mark.parametrize("reply", [ANSWER, say("assistant", ""), say("assistant", f"So.\n{CHATML}")])
def test_messages_the_saved_template_and_its_text_agree(family, reply):
    folder, opening = family
    encoder = encoder_of(folder, pooling="next_turn")
    sequence, text = encode(encoder, [QUESTION], [reply])
    assert text == encode(encoder_of(folder), [QUESTION], [reply])[1] + opening
    tokenizer, ids = encoder.tokenizer, sequence.ids.tolist()
    assert tokenizer.apply_chat_template([QUESTION, reply], return_dict=False) == ids
    assert encoder.render(Conversation([QUESTION], [reply])) == text

    prompt = tokenizer.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True)
    assert not prompt.endswith(opening)
    padded, ended = text + 2 * tokenizer.pad_token, text + tokenizer.eos_token
    for given in (text, text.rstrip(), padded, ended, text.removesuffix(opening)):
        assert encoder.encode_rendered([Rendered(given, prompt)])[0].ids.tolist() == ids


@pytest.mark.parametrize("family", ["qwen3", "llama3_1"], indirect=True)
def test_the_saved_template_agrees_after_a_tool_call(family):
    encoder, call = encoder_of(family[0], pooling="next_turn"), calls({"town": "Oslo"}, content="")
    expected = encoder.tokenizer.apply_chat_template([QUESTION, call], return_dict=False)
    assert encode(encoder, [QUESTION], [call])[0].ids.tolist() == expected


def test_a_saved_template_is_read_again_with_one_opening_or_as_asked(family, tmp_path):
    folder, _ = family
    plain, encoder = encoder_of(folder), encoder_of(folder, pooling="next_turn")
    encoder.tokenizer.save_pretrained(tmp_path)
    for pooling, expected in ((None, encoder), ("next_turn", encoder), ("last", plain)):
        again = load_encoder(ModelSettings(name=str(folder), pooling=pooling), tmp_path)
        assert again.tokenizer.chat_template == expected.tokenizer.chat_template
        assert again.settings == plain.settings
    borrowed = encoder_of(folder, chat_template=str(tmp_path))
    assert borrowed.tokenizer.chat_template == plain.tokenizer.chat_template


def test_a_cut_keeps_the_opening_and_stays_within_the_context(backbone):
    plain, encoder = encoder_of(backbone), encoder_of(backbone, pooling="next_turn")
    long, opening = (
        [Conversation([QUESTION], [say("assistant", "word " * 900)])],
        encoder.opening.ids.tolist(),
    )
    assert encoder.encode(long, 40)[0].ids.tolist() == plain.encode(long, 40)[0].ids.tolist() + opening
    [whole] = encoder.encode(long)
    assert (len(whole.ids), whole.ids[-len(opening) :].tolist()) == (plain.context_length, opening)


def test_data_that_gets_the_opening_later_is_that_which_was_encoded_with_it(backbone, pairs_file):
    settings, encoder = DataSettings(train=[str(pairs_file)], max_length=24), encoder_of(backbone)
    later = prepare_data(settings, encoder).followed_by(encoder.next_turn())
    direct = prepare_data(settings, encoder_of(backbone, pooling="next_turn"))
    assert (later.fingerprint, later.counts()) == (direct.fingerprint, direct.counts())
    assert 0 < later.train.counts()["truncated"] <= len(PAIRS)
    for ours, theirs in ((later.train, direct.train), (later.eval, direct.eval)):
        assert ours.response_lengths.tolist() == theirs.response_lengths.tolist()
        for index in range(len(ours.lengths)):
            assert ours.sequence(index).ids.tolist() == theirs.sequence(index).ids.tolist()


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_it_is_refused_where_no_special_token_parts_the_turns(backbone_of, architecture):
    with pytest.raises(ConfigError, match=r"model\.pooling=next_turn"):
        encoder_of(backbone_of(architecture), pooling="next_turn")
