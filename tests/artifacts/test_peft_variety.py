"""Adapters that peft wrote for multimodal classes, resized embeddings or a language model."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import lora_rm
from lora_rm.errors import ConfigError, ModelError
from lora_rm.model import foreign
from tests import tiny
from tests.artifacts.test_foreign import PROMPT, RESPONSES, rewards_of

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:peft"), pytest.mark.slow]

EXACT = {"model.quantization": "none"}
# The new token is in every conversation, so that its row matters.
TEMPLATE = "<new>" + tiny.CHAT_TEMPLATE


def save(base, folder, task="SEQ_CLS", rows=None, kind=None, **lora):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<pad>")
    if task == "SEQ_CLS":
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    else:
        model = (kind or AutoModelForCausalLM).from_pretrained(base)
    if rows:
        tokenizer.add_special_tokens({"pad_token": "[PAD]", "extra_special_tokens": ["<new>"]})
        tokenizer.chat_template = TEMPLATE
        model.resize_token_embeddings(rows, mean_resizing=False)
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    model = get_peft_model(model, LoraConfig(task_type=task, **{"target_modules": "all-linear", **lora}))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def assert_scores_everywhere(folder, expected):
    """Loaded, saved again by us, and merged."""
    lora_rm.RewardModel.from_pretrained(folder).save_pretrained(again := folder.with_name("again"))
    merged = [lora_rm.merge_adapters(each, f"{each}-merged", dtype="float32") for each in (folder, again)]
    for each in (folder, again, *merged):
        assert lora_rm.load(each).score(PROMPT, RESPONSES) == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def multimodal(backbone_of, tmp_path_factory):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=tiny.ARCHITECTURES["qwen3_5_text"], vision_config=vision)
    folder = tmp_path_factory.mktemp("qwen3_5")
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return {"gemma3": backbone_of("gemma3"), "qwen3_5": folder}


@pytest.mark.parametrize(
    ("architecture", "lora"),
    [
        ("gemma3", {}),
        ("qwen3_5", {}),
        (
            "gemma3",
            {
                "target_modules": r".*language_model.*q_proj",
                "alpha_pattern": {"language_model.layers.1.*": 3},
            },
        ),
    ],
)
def test_a_reward_adapter_on_a_multimodal_model(architecture, lora, multimodal, tmp_path):
    expected = rewards_of(*save(multimodal[architecture], tmp_path / "theirs", **lora))
    assert_scores_everywhere(tmp_path / "theirs", expected)


RESIZED = {
    "grown": {"rows": 402},
    "padded": {"rows": 448},
    "trained rows": {"rows": 402, "trainable_token_indices": [400, 401]},
    "trained whole": {"rows": 402, "modules_to_save": ["embed_tokens"]},
    "adapted": {"rows": 402, "target_modules": ["embed_tokens", "q_proj"]},
}


@pytest.fixture(autouse=True)
def _a_tiny_table_can_be_too_large_for_rows(monkeypatch):
    monkeypatch.setattr(foreign, "_MOST_TOKEN_ROWS", 100)


@pytest.mark.parametrize("case", RESIZED)
def test_a_reward_adapter_with_resized_embeddings(case, backbone, tmp_path):
    expected = rewards_of(*save(backbone, tmp_path / "theirs", **RESIZED[case]))
    assert_scores_everywhere(tmp_path / "theirs", expected)


def test_resizing_may_shrink_a_table_with_spare_rows(tmp_path):
    base = tiny.make_backbone(tmp_path / "base", vocab_size=448)
    assert_scores_everywhere(tmp_path / "theirs", rewards_of(*save(base, tmp_path / "theirs", rows=402)))


def test_adapters_with_resized_embeddings_can_be_averaged(backbone, tmp_path):
    expected = rewards_of(*save(backbone, tmp_path / "theirs", rows=448))
    merged = lora_rm.merge_adapters([tmp_path / "theirs"] * 2, tmp_path / "mean", dtype="float32")
    assert lora_rm.load(merged).score(PROMPT, RESPONSES) == pytest.approx(expected, abs=1e-4)


def assert_starts_as(folder, reference, tokenizer):
    chat = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": RESPONSES[0]}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    model = lora_rm.RewardModel.from_pretrained(folder, EXACT)
    assert model.encoder.tokenizer.apply_chat_template(chat)["input_ids"] == ids[0].tolist()
    with torch.no_grad():
        expected = model.head.rewards(reference(ids, output_hidden_states=True).hidden_states[-1][:, -1])
        torch.testing.assert_close(model(ids), expected, atol=1e-4, rtol=0)
        model.save_pretrained(again := folder.with_name("again"))
        shutil.rmtree(folder)
        torch.testing.assert_close(
            lora_rm.RewardModel.from_pretrained(again)(ids), expected, atol=1e-4, rtol=0
        )


SFT = {
    **RESIZED,
    "few layers": {"target_modules": ["v_proj", "lm_head"], "layers_to_transform": [1], "lora_alpha": 5},
    "patterns": {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}, "use_rslora": True},
    "dora": {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["lm_head", "norm"]},
}


@pytest.mark.parametrize("case", SFT)
def test_a_new_model_starts_as_its_sft_adapter(case, backbone, tmp_path):
    assert_starts_as(tmp_path / "sft", *save(backbone, tmp_path / "sft", "CAUSAL_LM", **SFT[case]))


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_an_sft_adapter_on_a_multimodal_model(architecture, multimodal, tmp_path):
    kind = transformers.AutoModelForImageTextToText
    assert_starts_as(
        tmp_path / "sft", *save(multimodal[architecture], tmp_path / "sft", "CAUSAL_LM", kind=kind)
    )


def test_an_sft_adapter_from_the_hub(backbone, tmp_path, monkeypatch):
    save(backbone, tmp_path, "CAUSAL_LM", r=2)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file: tmp_path / file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    model = lora_rm.RewardModel.from_pretrained("team/sft-adapter", EXACT)
    assert (model.source.name, model.peft_config.r) == (str(backbone.resolve()), 2)


@pytest.mark.usefixtures("no_report")
def test_training_from_an_sft_adapter_gives_an_ordinary_adapter(cli, backbone, pairs_file, tmp_path):
    save(backbone, sft := tmp_path / "sft", "CAUSAL_LM", r=2, target_modules=["q_proj"])
    run = tmp_path / "run"
    command = (
        "train",
        "--model",
        sft,
        "--data",
        pairs_file,
        "--output",
        run,
        "train.max_steps=2",
        "lora.rank=4",
    )
    result = cli(*command, "model.quantization=none")
    assert result.code == 0, result.err
    assert "lora.rank=4" in result.err
    assert "rank: 2\n" in (run / "config.yaml").read_text(encoding="utf-8")
    assert cli(*command, "model.quantization=none", "--resume").code == 0
    tokenizer = AutoTokenizer.from_pretrained(run / "adapter")
    plain = AutoModelForSequenceClassification.from_pretrained(
        backbone, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    expected = rewards_of(PeftModel.from_pretrained(plain, run / "adapter"), tokenizer)
    assert lora_rm.load(run).score(PROMPT, RESPONSES) == pytest.approx(expected, abs=1e-4)


def test_every_other_use_of_an_sft_adapter_names_a_way_on(adapter, backbone, pairs_file, tmp_path):
    save(backbone, sft := tmp_path / "sft", "CAUSAL_LM")
    for use in (lora_rm.load, lambda name: lora_rm.merge_adapters(name, tmp_path / "merged")):
        with pytest.raises(ModelError, match="lora-rm train --model"):
            use(sft)
    with pytest.raises(ModelError, match=r"--model.*train\.start_from"):
        lora_rm.train(
            model=backbone, data=pairs_file, output=tmp_path / "run", settings={"train.start_from": sft}
        )
    with pytest.raises(ModelError, match=r"adapter.*model\.name"):
        lora_rm.load(adapter, settings={"model.name": str(sft)})
    with pytest.raises(ConfigError, match="merge_and_unload"):
        lora_rm.RewardModel.from_pretrained(sft, {"freeze_layer": 1})
    stored = json.loads((sft / "adapter_config.json").read_bytes()) | {
        "base_model_name_or_path": "/moved/base"
    }
    (sft / "adapter_config.json").write_text(json.dumps(stored), encoding="utf-8")
    with pytest.raises(ModelError, match="Correct base_model_name_or_path"):
        lora_rm.RewardModel.from_pretrained(sft)
