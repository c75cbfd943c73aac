"""A mixture's experts: how they are quantized as they load, and how they are multiplied."""

import copy
import json
import logging
import re

import bitsandbytes as bnb
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

import lora_rm
from lora_rm.batching.collators import PaddedCollator
from lora_rm.config.model import ModelSettings
from lora_rm.errors import ModelError
from lora_rm.model.experts import STACKS, has_quantized_experts, is_experts, quantize_stack
from lora_rm.model.kernels import experts, install, masked_attention
from lora_rm.model.quantization import is_quantized, quantized_share
from tests import mixtures, tiny
from tests.export.plain import PROMPT, RESPONSES, assert_same, our_scores, plain_scores
from tests.gpu.helpers import distance, flat
from tests.model import test_parity

pytestmark = pytest.mark.slow


def layers_of(model):
    return [module for module in model.modules() if is_experts(module)]


@pytest.fixture
def small_pieces(monkeypatch):
    """Stacks load in several pieces, and a layer takes several groups, with an expert cut into runs."""
    monkeypatch.setattr("lora_rm.model.experts._PIECE_WEIGHTS", 5000)
    monkeypatch.setattr(experts, "_MOST_ROWS", 24)
    monkeypatch.setattr(experts, "_TILE", 2)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(("kind", "double"), [("nf4", True), ("fp4", False), ("int8", False)])
@pytest.mark.parametrize("shape", [(7, 48, 32), (3, 32, 96)])
def test_a_stack_holds_what_bitsandbytes_gives_for_the_whole(kind, double, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    settings = ModelSettings(quantization=kind, double_quantization=double)
    reads = []
    codes = quantize_stack(lambda rows: reads.append(rows) or weight[rows], shape, settings, weight.device)
    stack, expected = experts.Stack(codes, torch.float32), mixtures.rounded(weight, kind, double)

    assert len(reads) > 1
    assert codes.nbytes == weight.numel() // (1 if kind == "int8" else 2)
    torch.testing.assert_close(stack.read(slice(None)), expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(stack.read(torch.tensor([2, 0])), expected[[2, 0]], atol=1e-6, rtol=0)


@pytest.mark.parametrize("skew", [0, 1, 4])
def test_groups_cover_each_slot_within_their_limits(skew):
    generator = np.random.default_rng(0)
    shares = np.exp(skew * generator.normal(size=128))
    choices = generator.choice(128, 32768, p=shares / shares.sum())
    groups = experts.plan_groups(choices, 42, 8192)

    assert all((choices[slots] == numbers[:, None]).all() for numbers, slots in groups)
    assert all(len(numbers) <= 42 and slots.size <= 8192 for numbers, slots in groups)
    covered = np.concatenate([np.unique(slots) for _, slots in groups])
    assert np.array_equal(np.sort(covered), np.arange(len(choices)))
    assert sum(slots.size for _, slots in groups) < 1.2 * len(choices)
    assert len(groups) <= 20


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("name", "kind"),
    [*((name, "nf4") for name in mixtures.MIXTURES), ("qwen3_moe", "int8"), ("mixtral", "none")],
)
def test_rewards_and_gradients_match_stock_layers_one_sequence_at_a_time(name, kind, tmp_path, caplog):
    base = mixtures.publish(tmp_path / "base", name)
    model = tiny.make_model(base, **{"model.quantization": kind})
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    assert has_quantized_experts(model) == (kind != "none")
    assert not [key for key in model.trained_parameters() if re.search(r"\.(experts|gate|router)\.", key)]
    model.save_pretrained(tmp_path / "adapter")
    reference = PeftModel.from_pretrained(
        mixtures.rounded_classifier(base, model, kind), tmp_path / "adapter", is_trainable=True
    )
    sequences = model.encoder.encode(mixtures.CONVERSATIONS)
    expected = torch.cat([reference(torch.tensor(each.ids)[None].long()).logits[0] for each in sequences])
    factors = torch.linspace(-1, 2, len(sequences))
    (expected @ factors).backward()
    gradients = {key.removeprefix("base_model.model."): p.grad for key, p in reference.named_parameters()}

    for checkpointed in (0, 4):
        model.zero_grad()
        model.checkpoint_blocks(checkpointed)
        found = model.rewards(model.collator(sequences))
        (found @ factors).backward()
        assert_same(found.detach().numpy(), expected.detach().numpy())
        ours = {key: parameter.grad for key, parameter in model.trained_parameters().items()}
        assert distance(flat(ours), flat({key: gradients.get(key) for key in ours})) < 1e-4


@pytest.mark.parametrize(
    ("settings", "is_rounded", "is_adapted"),
    [
        ({}, False, False),
        ({"lora.targets": ["router.proj"]}, False, True),
        ({"model.quantize_experts": False}, True, True),
    ],
    ids=["by default", "named", "as in earlier runs"],
)
def test_a_linear_router_is_frozen_and_exact_and_merges(settings, is_rounded, is_adapted, tmp_path):
    model = tiny.make_model(mixtures.publish(tmp_path / "base", "gemma4_text"), **settings)
    assert any(map(is_quantized, model.blocks[0].router.modules())) == is_rounded
    assert any(".router." in key for key in model.trained_parameters()) == is_adapted
    model.save_pretrained(tmp_path / "run")
    assert lora_rm.merge_adapters(tmp_path / "run", tmp_path / "merged", dtype="float32").drift.largest < 1e-4


def test_a_router_that_subclasses_a_linear_layer_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setitem(
        tiny.ARCHITECTURES, "phimoe", {**tiny.ARCHITECTURES["llama"], "num_local_experts": 16}
    )
    settings = {"model.quantization": "none", "model.quantize_experts": False}
    model = tiny.make_model(tiny.make_backbone(tmp_path / "base", "phimoe"), **settings)
    # As `train.products=int8` does on a card.
    install.use_own_products(model.blocks, unquantized_too=True)
    test_parity.assert_same(test_parity.ours(model), test_parity.stock(model, tmp_path / "adapter"))


def test_in_16_bits_the_checks_on_loading_still_fail_where_they_should(backbone_of, tmp_path, monkeypatch):
    base, settings = backbone_of("qwen3_moe"), {"model.dtype": "float16"}
    file = tiny.make_adapter(tmp_path, base, **settings) / "adapter_model.safetensors"
    tensors = {key: value.clone() * (".1.self_attn" not in key) for key, value in load_file(file).items()}
    save_file(tensors, tmp_path / "damaged")
    (tmp_path / "damaged").replace(file)
    with pytest.raises(ModelError, match="reference rewards"):
        our_scores(tmp_path, **settings)

    def ignoring_the_tree(query, key, value, _runs, _window, scale, *options):
        return masked_attention.attend_nodes(query, key, value, None, scale, *options)

    monkeypatch.setattr("lora_rm.model.kernels.attention.masked_attention", ignoring_the_tree)
    assert isinstance(tiny.make_model(base, **settings).collator, PaddedCollator)


def test_only_the_gate_and_up_outputs_are_kept_for_the_backward_pass(backbone_of):
    layer, kept = layers_of(tiny.make_model(backbone_of("qwen3_moe")))[0], []
    x, weights = torch.randn(5, 32, requires_grad=True), torch.rand(5, 2)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape) or t, lambda t: t):
        layer(x, torch.tensor([[0, 1]] * 5), weights)
    assert kept == [(10, 64), (5, 2)]


def test_a_faulty_product_falls_back_to_the_stock_loop(backbone_of, monkeypatch, caplog):
    def rewards(model):
        return np.array(lora_rm.Scorer.of(model).score(PROMPT, RESPONSES))

    expected = rewards(tiny.make_model(backbone_of("qwen3_moe")))
    multiply = experts._multiply
    monkeypatch.setattr(
        experts, "_multiply", lambda *a, backward=False: multiply(*a, backward=backward) * 1.1
    )
    assert_same(rewards(tiny.make_model(backbone_of("qwen3_moe"))), expected)
    assert "one by one" in caplog.text


def test_a_copy_and_an_ensemble_member_have_the_same_experts(backbone_of, tmp_path):
    adapter = tiny.make_adapter(tmp_path, backbone_of("qwen3_moe"), **{"model.quantization": "int8"})
    first, second = (model for model, _ in mixtures.load_both(adapter, adapter))
    assert layers_of(first)[0].down_proj is layers_of(second)[0].down_proj
    assert_same(lora_rm.Scorer.of(copy.deepcopy(second)).score(PROMPT, RESPONSES), our_scores(adapter))


def test_random_weights_are_quantized_too(backbone_of):
    model = tiny.make_model(backbone_of("qwen3_moe") / "config.json")
    assert all(
        isinstance(getattr(each, key), bnb.nn.Params4bit) for each in layers_of(model) for key in STACKS
    )
    assert quantized_share(model.transformer, model.architecture) > 0.98


@pytest.mark.parametrize("lost", [("up_proj",), ("gate_proj", "up_proj"), ("down_proj",)])
def test_a_checkpoint_that_lacks_an_expert_is_refused(tmp_path, lost):
    file = tiny.make_backbone(tmp_path, "qwen3_moe") / "model.safetensors"
    keys = [f"model.layers.1.mlp.experts.2.{name}.weight" for name in lost]
    save_file({k: v.clone() for k, v in load_file(file).items() if k not in keys}, tmp_path / "other")
    (tmp_path / "other").replace(file)
    with pytest.raises(ModelError, match=r"lacks 1 of .* model\.layers\.1\.mlp\.experts\."):
        tiny.make_model(tmp_path)


def test_a_checkpoint_from_bitsandbytes_has_its_experts_quantized_or_is_refused(backbone_of, tmp_path):
    base, config = tmp_path / "base", BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    original = backbone_of("qwen3_moe")
    AutoModelForCausalLM.from_pretrained(original, quantization_config=config).save_pretrained(base)
    tiny.make_tokenizer().save_pretrained(base)
    adapter = tiny.make_adapter(tmp_path / "adapter", base)
    assert_same(
        our_scores(adapter),
        our_scores(tiny.make_adapter(tmp_path / "other", original, **{"model.double_quantization": False})),
    )
    assert lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32").drift.largest < 1e-4

    # As transformers 4 saved it, where each expert was a linear layer.
    tensors = {key: value.clone() for key, value in load_file(base / "model.safetensors").items()}
    for key in [key for key in tensors if ".experts." in key]:
        tensors[key], state = bnb.functional.quantize_4bit(tensors[key], quant_type="nf4")
        tensors |= {f"{key}.{part}": value.clone() for part, value in state.as_dict(packed=True).items()}
    save_file(tensors, tmp_path / "packed")
    (tmp_path / "packed").replace(base / "model.safetensors")
    with pytest.raises(ModelError, match=r"experts.*already quantized"):
        tiny.make_model(base)


def test_a_checkpoint_in_mxfp4_is_refused_before_any_weight_is_read(tmp_path):
    base = mixtures.publish(tmp_path, "gpt_oss")
    (base / "model.safetensors").unlink()
    config = json.loads((base / "config.json").read_bytes()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (base / "config.json").write_text(json.dumps(config), encoding="utf-8")
    with pytest.raises(ModelError, match=r"quantized with mxfp4.*16-bit copy"):
        tiny.make_model(base)


def test_an_adapter_loads_with_the_experts_that_it_was_trained_on(backbone_of, tmp_path, caplog):
    base, settings = backbone_of("qwen3_moe"), {"model.quantize_experts": False}
    plain, quantized = (
        tiny.make_adapter(tmp_path / "a", base, **settings),
        tiny.make_adapter(tmp_path / "b", base),
    )
    stored = [json.loads((each / "lora_rm.json").read_bytes()) for each in (plain, quantized)]
    assert [each["quantized_experts"] for each in stored] == [False, True]
    assert [has_quantized_experts(model) for model, _ in mixtures.load_both(plain, quantized)] == [
        False,
        True,
    ]
    with pytest.raises(ModelError, match="quantize_experts"):
        lora_rm.merge_adapters([plain, quantized], tmp_path / "mean")

    with caplog.at_level(logging.WARNING):
        assert_same(our_scores(quantized, **settings), our_scores(plain))
    assert "model.quantize_experts=true" in caplog.text


def test_an_adapter_that_peft_put_on_the_experts_takes_effect(backbone_of, tmp_path):
    base, tokenizer = backbone_of("qwen3_moe"), tiny.make_tokenizer()
    tokenizer.pad_token = "<pad>"
    classifier = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1, pad_token_id=1)
    config = LoraConfig(
        task_type="SEQ_CLS",
        target_modules=["q_proj"],
        target_parameters=[f"experts.{key}" for key in STACKS],
        init_lora_weights=False,
    )
    model = get_peft_model(classifier, config)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert_same(our_scores(tmp_path), plain_scores(model, tokenizer))
