"""Train -> reload -> plain peft -> merge -> plain transformers, with the same rewards at every step."""

import json
import re
from functools import partial

import bitsandbytes as bnb
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
)

import lora_rm
from lora_rm.export import shards
from lora_rm.model.stored_weights import TEXT_TOWER_KEYS
from tests import tiny
from tests.export.plain import (
    PROMPT,
    RESPONSES,
    assert_same,
    merged_scores,
    our_scores,
    plain_scores,
    scores_without_a_classifier,
)
from tests.mixtures import rounded

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
OPTIONS = [
    ("llama", {"model.double_quantization": False, "lora.rslora": True, "lora.alpha": 3}),
    ("llama", {"lora.dora": True}),
    ("llama", {"freeze.policy": "all_but_top", "freeze.layers": 1, "freeze.train_norms": True}),
    ("llama", {"freeze.policy": "backbone"}),
    ("llama", {"model.new_tokens": ["colour of", "<tool>"]}),
    ("gpt2", {"lora.dora": True, "model.quantization": "none"}),
    ("gpt2", {"lora.dora": True, "freeze.train_norms": True}),
]
CASES = [
    *((name, {"model.quantization": "nf4"}) for name in tiny.ARCHITECTURES),
    *(("llama", {"model.quantization": kind}) for kind in ("fp4", "int8", "none")),
    *((name, {"model.quantization": "int8"}) for name in ("gpt2", "bert")),
    *OPTIONS,
]


def peft_scores(adapter, backbone, model):
    """The base in transformers' own bitsandbytes layers, and the adapter in peft's."""
    settings, tokenizer = model.config.model, AutoTokenizer.from_pretrained(adapter)
    config = AutoConfig.from_pretrained(backbone).get_text_config()
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    kind = (
        AutoModelForSequenceClassification
        if model.architecture.has_stock_classifier
        else type(model.transformer)
    )
    options = {}
    if settings.quantization != "none":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=settings.quantization == "int8",
            load_in_4bit=settings.quantization != "int8",
            bnb_4bit_quant_type="fp4" if settings.quantization == "fp4" else "nf4",
            bnb_4bit_use_double_quant=settings.double_quantization,
            llm_int8_skip_modules=[
                "score",
                "classifier",
                "pooler",
                "head",
                ".*pooler",
                ".*project_in",
                ".*project_out",
                ".*per_layer_model_projection",
            ],
        )
    base = kind.from_pretrained(
        backbone,
        config=config,
        dtype=torch.float32,
        device_map="cpu",
        attn_implementation="eager",
        key_mapping=TEXT_TOWER_KEYS,
        **options,
    )
    for layer in base.modules():
        layer.support_avx512bf16_for_cpu = False
    for name, stack in base.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # transformers leaves these whole.
            stack.data = rounded(stack.data, settings.quantization, settings.double_quantization)
    if settings.new_tokens:
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    wrapped = PeftModel.from_pretrained(base, adapter).eval()
    for layer in wrapped.modules():
        if isinstance(layer, bnb.nn.Linear8bitLt):
            # Stock int8 layers also quantize their input, which would hide a fault in its noise.
            weight = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
            layer.forward = partial(torch.nn.functional.linear, weight=weight, bias=layer.bias)
    return plain_scores(wrapped, tokenizer, responses_for(model))


def responses_for(model):
    """LongRoPE switches by the batch's longest sequence, so those of one batch stay on one side."""
    return (
        [response + " Really." * 4 for response in RESPONSES]
        if model.architecture.rope_boundary
        else RESPONSES
    )


def train(folder, backbone, settings):
    """A few large steps. Returns the model as training left it in memory."""
    steps = {"max_steps": 3, "batch_size": 2, "warmup": 0, "schedule": "constant", "warm_start": False}
    steps["hardening"] = False
    events = []
    lora_rm.train(
        model=backbone,
        data=tiny.PAIRS,
        output=folder,
        settings={"train": steps, "lora.rank": 4, "data.eval_fraction": 0, "train.learning_rate": 0.02}
        | settings,
        callbacks=[events.append],
    )
    model = events[-1].model
    assert [name for name, value in model.trained_parameters().items() if not value.any()] == []
    return model


def check_chain(folder, backbone, settings):
    model = train(folder, backbone, settings)
    responses = responses_for(model)
    expected = lora_rm.Scorer.of(model).score(PROMPT, responses)

    assert_same(our_scores(folder / "adapter", responses), expected)
    in_peft = peft_scores(folder / "adapter", backbone, model)
    assert_same(in_peft, expected)
    merged = lora_rm.merge_adapters([folder / "adapter"], folder / "merged", dtype="float32")
    assert merged.drift.largest < 1e-4
    assert merged.drift.flipped == 0
    plain = merged_scores if model.architecture.has_stock_classifier else scores_without_a_classifier
    assert_same(plain(folder / "merged", responses), expected)
    assert_same(our_scores(folder / "merged", responses), expected)


def shallow_backbone(folder, architecture):
    """Two blocks take half the time of four. A hybrid needs more, to have each kind of layer."""
    sizes = tiny.ARCHITECTURES[architecture]
    if "text_config" in sizes or architecture in ("qwen3_5_text", "lfm2"):
        return tiny.make_backbone(folder, architecture)
    kinds = {"layer_types": sizes["layer_types"][:2]} if "layer_types" in sizes else {}
    return tiny.make_backbone(folder, architecture, num_hidden_layers=2, **kinds)


@pytest.mark.parametrize(("architecture", "settings"), CASES, ids=lambda value: str(value).replace(" ", ""))
def test_chain(tmp_path, monkeypatch, architecture, settings):
    # Small enough that tables are cut into pieces, and models into shards.
    monkeypatch.setattr("lora_rm.artifacts.weights._PIECE_VALUES", 32 * 67)
    monkeypatch.setattr(shards, "SHARD_BYTES", 60_000)
    check_chain(tmp_path / "run", shallow_backbone(tmp_path / "base", architecture), settings)
    assert (tmp_path / "run/merged" / "model.safetensors.index.json").exists()


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2", "bert"])
def test_a_run_with_every_default_merges(tmp_path, backbone_of, architecture):
    """A decoder gets a chosen depth, and a hardened head without steps."""
    events = []
    run = lora_rm.train(
        model=backbone_of(architecture), data=tiny.PAIRS, output=tmp_path / "run", callbacks=[events.append]
    )
    assert run.summary["warm_start"] and run.summary["hardening"]
    model = events[-1].model
    expected = lora_rm.Scorer.of(model).score(PROMPT, RESPONSES)
    assert_same(our_scores(run.adapter), expected)
    lora_rm.merge_adapters(run, tmp_path / "merged", dtype="float32")
    plain = merged_scores if model.architecture.has_stock_classifier else scores_without_a_classifier
    assert_same(plain(tmp_path / "merged", RESPONSES), expected)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "sentence-transformers/all-MiniLM-L6-v2"])
def test_chain_on_a_real_model(tmp_path, name):
    check_chain(
        tmp_path, name, {"freeze.policy": "all_but_top", "freeze.layers": 2, "train.learning_rate": 1e-3}
    )


@pytest.mark.parametrize(("architecture", "kind"), [("llama", "nf4"), ("llama", "int8"), ("gpt2", "nf4")])
def test_a_base_that_came_quantized(tmp_path, backbone_of, architecture, kind):
    quantization = BitsAndBytesConfig(
        load_in_8bit=kind == "int8",
        load_in_4bit=kind == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
    )
    original, base = backbone_of(architecture), tmp_path / "base"
    AutoModelForCausalLM.from_pretrained(
        original, quantization_config=quantization, device_map="cpu"
    ).save_pretrained(base)
    AutoTokenizer.from_pretrained(original).save_pretrained(base)
    adapter = tiny.make_adapter(tmp_path / "adapter", base)

    lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32")
    assert_same(merged_scores(tmp_path / "merged"), our_scores(adapter))
    with pytest.raises(lora_rm.ModelError, match="no original"):
        lora_rm.merge_adapters(adapter, tmp_path / "other", onto="original")


@pytest.mark.parametrize("pickled", [False, True])
def test_a_base_in_bfloat16_is_quantized_from_that_type(tmp_path, backbone, pickled):
    base = tmp_path / "base"
    model = AutoModelForCausalLM.from_pretrained(backbone, dtype=torch.bfloat16)
    model.model.norm.weight.data = torch.rand(32) + 0.5  # Published models mix types like this.
    model.save_pretrained(base)
    AutoTokenizer.from_pretrained(backbone).save_pretrained(base)
    if pickled:
        torch.save(model.state_dict(), base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    adapter = tiny.make_adapter(tmp_path / "adapter", base)
    lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32")
    assert_same(merged_scores(tmp_path / "merged"), our_scores(adapter), 1e-5)


def test_experts_keep_the_published_layout(tmp_path, backbone_of):
    base = backbone_of("qwen3_moe")
    lora_rm.merge_adapters(tiny.make_adapter(tmp_path / "adapter", base), tmp_path / "merged", verify=False)
    merged, published = (set(load_file(path / "model.safetensors")) for path in (tmp_path / "merged", base))
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in merged
    assert merged ^ published == {"score.weight", "lm_head.weight"}


def test_mean_pooling_merges_and_says_what_transformers_cannot_do(tmp_path, backbone, cli):
    adapter = tiny.make_adapter(tmp_path / "adapter", backbone, **{"model.pooling": "mean"})
    result = cli("merge-adapters", adapter, "--output", tmp_path / "merged", "--dtype", "fp32")
    assert "last token" in result.err
    assert_same(our_scores(tmp_path / "merged"), our_scores(adapter))
    assert "AutoModelForSequenceClassification" not in (tmp_path / "merged" / "README.md").read_text("utf-8")


def test_a_model_with_no_classifier_class_says_so(tmp_path, backbone_of, cli):
    adapter = tiny.make_adapter(tmp_path / "adapter", backbone_of("lfm2"))
    result = cli("merge-adapters", adapter, "--output", tmp_path / "merged", "--dtype", "fp32", "--json")
    assert re.search("classifier.*lfm2", result.err)
    assert json.loads(result.out)["drift"]["largest"] < 1e-4
    assert not AutoModel.from_pretrained(tmp_path / "merged", output_loading_info=True)[1]["missing_keys"]
