"""Checkpoints in other toolkits' layouts. Expected rewards come from the text that each would build."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

import lora_rm
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.config.model import ModelSettings
from lora_rm.text.tokenizer import load_encoder
from tests import tiny
from tests.export.plain import (
    PROMPT,
    RESPONSES,
    assert_same,
    chats,
    contents,
    merged_scores,
    our_scores,
    plain_scores,
)

pytestmark = pytest.mark.slow
# As in ChatML, a line break follows each end token, and there is no BOS.
TEMPLATE = (
    "{% for m in messages %}{{ '<turn>' + m['role'] + '\\n' + m['content'] + '</s>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}\n"
)
CHAT = f"<turn>user\n{PROMPT}</s>\n<turn>assistant\n{{}}</s>"
HEAD, BIAS = torch.linspace(-0.3, 0.3, 32)[None], torch.tensor([0.75])


@pytest.fixture(scope="module")
def base(tmp_path_factory, backbone):
    folder = shutil.copytree(backbone, tmp_path_factory.mktemp("chatml") / "base")
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return folder


def expected_rewards(model, base, text, bias):
    tokenizer, rewards = AutoTokenizer.from_pretrained(base), []
    for response in RESPONSES:
        ids = tokenizer(text.format(response), add_special_tokens=False, return_tensors="pt").input_ids
        with torch.no_grad():
            hidden = model.eval()(ids, output_hidden_states=True).hidden_states[-1]
        rewards.append(float(hidden[0, -1] @ HEAD[0] + bias))
    return np.array(rewards)


def tuned(base):
    """A backbone that training has moved away from its base."""
    model = AutoModel.from_pretrained(base)
    for parameter in model.parameters():
        parameter.data.mul_(1.2)
    return model, {f"model.{key}": value for key, value in model.state_dict().items()}


def llama_factory(folder, base, pickled=False, **lora):
    model = AutoModelForCausalLM.from_pretrained(base)
    if lora:
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **lora))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    head = {"v_head.summary.weight": HEAD, "v_head.summary.bias": BIAS}
    if pickled:
        torch.save(head, folder / "value_head.bin")
    else:
        save_file(head, folder / "value_head.safetensors")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["v_proj"], "modules_to_save": ["lm_head", "embed_tokens"], "pickled": True},
        {},
    ],
    ids=["lora", "additional targets", "full"],
)
def test_llama_factory(cli, base, tmp_path, options):
    expected = expected_rewards(llama_factory(tmp_path / "theirs", base, **options), base, CHAT + "\n", BIAS)
    before = contents(tmp_path / "theirs")
    result = cli("import", tmp_path / "theirs", "--output", tmp_path / "ours")
    assert result.code == 0, result.err
    assert_same(our_scores(tmp_path / "ours"), expected)
    merged = tmp_path / "ours"
    if options:
        result = cli("merge-adapters", merged, "--output", merged := tmp_path / "merged", "--dtype", "fp32")
        assert_same(our_scores(merged), expected)
    assert re.search(r"bias.*lora_rm\.json", result.err)
    assert_same(merged_scores(merged), expected - 0.75)
    assert contents(tmp_path / "theirs") == before


def test_the_function_returns_what_json_prints(cli, base, tmp_path):
    llama_factory(tmp_path / "theirs", base, target_modules=["q_proj"])
    printed = json.loads(cli("import", tmp_path / "theirs", "--output", tmp_path / "ours", "--json").out)
    assert lora_rm.import_model(tmp_path / "theirs", tmp_path / "ours", overwrite=True) == printed
    assert (printed["kind"], printed["imported_from"]) == ("adapter", "LLaMA-Factory")


def test_llama_factory_says_how_to_set_its_system_message(cli, base, tmp_path):
    model = llama_factory(tmp_path / "theirs", base, target_modules=["q_proj"])
    command = "import", tmp_path / "theirs", "--output", tmp_path / "ours"
    assert "model.chat_template=system.json" in cli(*command).err
    (tmp_path / "system.json").write_text('{"system_message": "Be brief."}', encoding="utf-8")
    assert cli(*command, "--overwrite", f"model.chat_template={tmp_path / 'system.json'}").code == 0
    text = f"<turn>system\nBe brief.</s>\n{CHAT}\n"
    assert_same(our_scores(tmp_path / "ours"), expected_rewards(model, base, text, BIAS))


def test_a_qlora_adapter_keeps_the_quantization_that_it_is_told(cli, base, tmp_path):
    llama_factory(tmp_path / "theirs", base, target_modules=["q_proj"])
    assert (
        cli("import", tmp_path / "theirs", "--output", tmp_path / "ours", "model.quantization=nf4").code == 0
    )
    assert read_manifest(tmp_path / "ours").quantization == "nf4"


def colossalchat(folder, base, **extra):
    """Pickled shards under modeling/, with no config and no tokenizer."""
    model, tensors = tuned(base)
    tensors |= {"value_head.weight": HEAD, "value_head.bias": BIAS, **extra}
    (folder / "modeling").mkdir(parents=True)
    files = {key: f"pytorch_model-0000{index % 2 + 1}.bin" for index, key in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({key: tensors[key] for key in tensors if files[key] == file}, folder / "modeling" / file)
    (folder / "modeling/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}), "utf-8")
    return model


def test_colossalchat(cli, base, tmp_path):
    model = colossalchat(tmp_path / "theirs", base)
    result = cli("import", tmp_path / "theirs", "--output", tmp_path / "ours")
    assert result.code == 2
    assert "--model" in result.err
    assert cli("import", tmp_path / "theirs", "--output", tmp_path / "ours", "--model", base).code == 0
    expected = expected_rewards(model, base, "<s>" + CHAT, BIAS)
    assert_same(our_scores(tmp_path / "ours"), expected)
    assert_same(merged_scores(tmp_path / "ours"), expected - 0.75)


def test_colossalchat_with_its_conversation_template(cli, base, tmp_path):
    model = colossalchat(tmp_path / "theirs", base)
    template = {
        "chat_template": "{% for m in messages %}{{ m.role + ': ' + m.content + '<turn>\\n' }}{% endfor %}",
        "system_message": 'Be "brief" {{ 1 }} %}\n\\é',
        "end_of_assistant": "<turn>",
    }
    (tmp_path / "chat.json").write_text(json.dumps(template), encoding="utf-8")
    settings = f"model.name={base}", f"model.chat_template={tmp_path / 'chat.json'}"
    assert cli("import", tmp_path / "theirs", "--output", tmp_path / "ours", *settings).code == 0
    system = template["system_message"].replace("{", "{{").replace("}", "}}")
    text = f"<s>system: {system}<turn>\nuser: {PROMPT}<turn>\nassistant: {{}}<turn>"
    assert_same(our_scores(tmp_path / "ours"), expected_rewards(model, base, text, BIAS))


def openrlhf(folder, base, prefix, saved=True):
    model, tensors = tuned(base)
    model.config.update({"value_head_prefix": prefix, "normalize_reward": False, "mean": 0.5, "std": 2.0})
    model.config.architectures = ["RewardModel"]
    model.config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    save_file(tensors | ({f"{prefix}.weight": HEAD} if saved else {}), folder / "model.safetensors")
    return model


@pytest.mark.parametrize("prefix", ["score", "value_head"])
def test_openrlhf(cli, base, tmp_path, prefix):
    expected = expected_rewards(openrlhf(tmp_path / "theirs", base, prefix), base, CHAT, 0)
    assert cli("import", tmp_path / "theirs", "--output", tmp_path / "ours").code == 0
    assert_same(our_scores(tmp_path / "ours"), expected)
    assert_same(merged_scores(tmp_path / "ours"), expected)
    assert_same(
        lora_rm.load(tmp_path / "ours").score(PROMPT, RESPONSES, normalize=True), (expected - 0.5) / 2
    )


def test_openrlhf_adds_an_end_token_and_a_template_of_the_users_is_kept(cli, base, tmp_path):
    model = openrlhf(tmp_path / "theirs", base, "score")
    template = tmp_path / "theirs" / "chat_template.jinja"
    template.write_text("{% for m in messages %}{{ m['content'] + '\\n' }}{% endfor %}", encoding="utf-8")
    cli("import", tmp_path / "theirs", "--output", tmp_path / "a")
    assert_same(our_scores(tmp_path / "a"), expected_rewards(model, base, PROMPT + "\n{} </s>", 0))
    cli("import", tmp_path / "theirs", "--output", tmp_path / "b", f"model.chat_template={template}")
    assert_same(our_scores(tmp_path / "b"), expected_rewards(model, base, PROMPT + "\n{}\n", 0))


def test_the_opening_in_a_template_of_ours_is_followed_by_the_toolkits_ending(cli, backbone, tmp_path):
    openrlhf(tmp_path / "theirs", backbone, "score")
    encoder = load_encoder(ModelSettings(name=str(backbone), pooling="next_turn"))
    encoder.tokenizer.save_pretrained(tmp_path / "theirs")
    refused = cli("import", tmp_path / "theirs", "--output", tmp_path / "ours", "model.pooling=next_turn")
    assert (refused.code, "model.pooling" in refused.err) == (2, True)
    assert cli("import", tmp_path / "theirs", "--output", tmp_path / "ours").code == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "ours")
    assert tokenizer.apply_chat_template(chats()[0], tokenize=False).endswith("</s><turn>user </s>")
    assert_same(our_scores(tmp_path / "ours"), merged_scores(tmp_path / "ours"))


def test_checkpoints_that_cannot_be_imported(cli, base, adapter, tmp_path):
    openrlhf(tmp_path / "headless", base, "score", saved=False)
    colossalchat(tmp_path / "unmerged", base, **{"model.layers.0.mlp.up_proj.lora_A": torch.ones(2, 32)})
    colossalchat(tmp_path / "deeper", base, **{"model.layers.4.mlp.up_proj.weight": torch.ones(64, 32)})
    colossalchat(tmp_path / "wider", base, **{"value_head.weight": torch.ones(1, 64)})
    colossalchat(tmp_path / "objects", base, note=Path("not a tensor"))
    (tmp_path / "empty").mkdir()
    for folder, message in {
        base: "no reward head",
        adapter: "needs no import",
        "headless": "was not saved",
        "unmerged": "not merged",
        "deeper": "no place for",
        "wider": "reads 64 values",
        "objects": "can run code",
        "empty": "has no weights",
        "missing": "does not exist",
    }.items():
        result = cli("import", tmp_path / folder, "--output", tmp_path / "ours", "--model", base)
        assert (result.code, message in result.err) == (2, True), result.err
    assert not list(tmp_path.glob("*ours*"))


def test_an_adapter_that_trl_trains_scores_and_merges(base, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<pad>")
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=1)
    rows = [
        {
            key: [{"role": "user" if key == "prompt" else "assistant", "content": text}]
            for key, text in pair.items()
        }
        for pair in tiny.PAIRS
    ]
    arguments = RewardConfig(
        str(tmp_path / "trl"),
        max_steps=3,
        learning_rate=0.02,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
    )
    trainer = RewardTrainer(
        model,
        args=arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="SEQ_CLS", r=4, target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model()
    assert all(value.any() for name, value in trainer.model.named_parameters() if "lora_B" in name)
    expected = plain_scores(trainer.model, tokenizer)

    assert_same(our_scores(tmp_path / "trl"), expected)
    lora_rm.merge_adapters(tmp_path / "trl", tmp_path / "merged", dtype="float32")
    assert_same(merged_scores(tmp_path / "merged"), expected)
    assert_same(our_scores(tmp_path / "merged"), expected)


@pytest.mark.parametrize(
    "options",
    [
        {
            "target_modules": ["embed_tokens", "q_proj"],
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"q_proj": 3},
        },
        {"target_modules": ["q_proj"], "bias": "all"},
    ],
    ids=["embeddings and patterns", "biases"],
)
def test_other_peft_adapters_merge(backbone_of, tmp_path, options):
    base = backbone_of("qwen2")
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<pad>")
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=1)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", **options))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(tmp_path / "peft", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "peft")
    lora_rm.merge_adapters(tmp_path / "peft", tmp_path / "merged", dtype="float32")
    assert_same(merged_scores(tmp_path / "merged"), plain_scores(model, tokenizer))


@pytest.mark.parametrize(
    ("bias", "file", "content", "message"),
    [
        ([torch.nan], "config.json", {}, "value_head.bias in"),
        ([1.0, 2.0], "config.json", {}, "is [1.0, 2.0]"),
        ([0.0], "config.json", [], "config.json"),
        ([0.0], "config.json", {"value_head_prefix": "value_head", "mean": "high"}, "is 'high'"),
        ([0.0], "config.json", {"value_head_prefix": "value_head", "std": -1}, "std in"),
        ([0.0], "adapter_model.bin.index.json", {}, "weight_map"),
    ],
)
def test_a_damaged_checkpoint_is_refused(cli, tmp_path, bias, file, content, message):
    (theirs := tmp_path / "theirs").mkdir()
    save_file(
        {"value_head.weight": HEAD, "value_head.bias": torch.tensor(bias)}, theirs / "model.safetensors"
    )
    (theirs / file).write_text(json.dumps(content), encoding="utf-8")
    result = cli("import", theirs, "--output", tmp_path / "ours")
    assert result.code == 2
    assert message in result.err
