"""Models that plain transformers and peft wrote give the rewards that they give there."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lora_rm
from lora_rm.errors import ModelError

PROMPT, RESPONSES = "What colour is the sky?", ["The sky is blue.", "No idea."]


def save(base, folder, pad="<pad>", **lora):
    """Write a classifier, or an adapter if there are options for one, and return its rewards."""
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token=pad)
    model = AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **lora))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return pytest.approx(rewards_of(model, tokenizer), abs=1e-5)


def rewards_of(model, tokenizer):
    if tokenizer.chat_template:
        chats = [
            [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": r}] for r in RESPONSES
        ]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    else:
        inputs = tokenizer([PROMPT] * 2, RESPONSES, padding=True, return_tensors="pt")
    return model.eval()(**inputs).logits[:, 0].tolist()


@pytest.mark.parametrize("lora", [{}, {"target_modules": "all-linear"}], ids=["whole", "adapter"])
def test_a_model_that_pads_with_its_end_token_is_read_before_it(lora, backbone, tmp_path):
    """TRL's default for Llama 3, which has no pad token."""
    expected = save(backbone, tmp_path / "theirs", pad="</s>", **lora)
    assert lora_rm.load(tmp_path / "theirs").score(PROMPT, RESPONSES) == expected
    if lora:
        lora_rm.merge_adapters(tmp_path / "theirs", tmp_path / "ours", dtype="float32")
        kinds = AutoModelForSequenceClassification, AutoTokenizer
        assert rewards_of(*(kind.from_pretrained(tmp_path / "ours") for kind in kinds)) == expected
    else:
        model = lora_rm.RewardModel.from_pretrained(tmp_path / "theirs", {"model.quantization": "none"})
        model.save_pretrained(tmp_path / "ours")
    assert lora_rm.load(tmp_path / "ours").score(PROMPT, RESPONSES) == expected


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_targets_that_also_match_an_encoders_head(architecture, backbone_of, tmp_path):
    save(backbone_of(architecture), tmp_path / "base")
    expected = save(tmp_path / "base", tmp_path / "adapter", target_modules=["query", "dense"])
    assert lora_rm.load(tmp_path / "adapter").score(PROMPT, RESPONSES) == expected


def test_an_ensembles_members_keep_their_own_biases(backbone_of, tmp_path):
    base, folders = backbone_of("qwen2"), [tmp_path / "plain", tmp_path / "biased"]
    expected = [
        save(base, folder, target_modules=["q_proj"], bias=bias)
        for folder, bias in zip(folders, ["none", "all"], strict=True)
    ]
    members = lora_rm.load(folders).models
    assert [lora_rm.Scorer.of(member).score(PROMPT, RESPONSES) for member in members] == expected


def test_a_base_of_another_architecture_is_refused(backbone, backbone_of, tmp_path):
    save(backbone, tmp_path, target_modules=["q_proj"])
    with pytest.raises(ModelError, match=r"\bGPT2"):
        lora_rm.load(tmp_path, settings={"model.name": str(backbone_of("gpt2"))})
