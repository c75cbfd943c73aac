"""What users do to an `nn.Module` either works on a patched backbone, or raises a clear error."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from peft.functional import set_adapter

import lora_rm
from lora_rm.batching.collators import PaddedCollator
from lora_rm.errors import ConfigError, ModelError
from lora_rm.model.kernels.attention import attention
from tests.model.test_parity import assert_same, ours, sequences_for, stock
from tests.model.test_reward_model import rewards
from tests.tiny import make_model

UNQUANTIZED = {"model.quantization": "none"}


def add_second_adapter(classifier):
    """One that is not zero, and is the same on every classifier of this shape."""
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["q_proj", "o_proj", "up_proj"], init_lora_weights=False)
    inject_adapter_in_model(config, classifier, "second")


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("active", [["second"], ["default", "second"], ["default"]], ids="+".join)
@pytest.mark.parametrize("targets", [None, ["k_proj"]], ids=["same layers", "other layers"])
def test_a_second_adapter_acts_as_in_stock_peft(backbone, tmp_path, active, targets):
    model = make_model(backbone, **UNQUANTIZED, **{"lora.targets": targets})
    before = rewards(model)
    model.save_pretrained(tmp_path)
    base = transformers.AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=1)
    plain = PeftModel.from_pretrained(base, tmp_path).get_base_model()
    plain.score = plain.score.modules_to_save["default"]
    for classifier in (lora_rm.unwrap(model), plain):
        add_second_adapter(classifier)
        set_adapter(classifier, active)
    expected = [plain(torch.tensor(each.ids)[None].long()).logits[0, 0] for each in sequences_for(model)]
    torch.testing.assert_close(rewards(model), torch.stack(expected), atol=1e-4, rtol=0)
    assert torch.allclose(rewards(model), before, atol=1e-3) == (active == ["default"])


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`", "ignore:You are trying to modify")
def test_a_second_adapter_with_its_own_head_trains_on_4_bit_weights(backbone):
    model = make_model(backbone)
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["v_proj"], init_lora_weights=False)
    get_peft_model(lora_rm.unwrap(model), config, "second")
    model.rewards(model.collator(sequences_for(model))).sum().backward()
    moved = {name for name, value in model.named_parameters() if value.grad is not None and value.grad.any()}
    assert moved == {name for name, _ in model.named_parameters() if ".second." in name}


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_a_model_with_a_second_adapter_is_not_saved_without_it(backbone, tmp_path):
    model = make_model(backbone)
    add_second_adapter(lora_rm.unwrap(model))
    with pytest.raises(ModelError, match="adapter 'second'"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "self_attn.k_proj",
        "self_attn.o_proj.base_layer",
        "mlp.gate_proj",
        "mlp.gate_proj.lora_A.default",
        "mlp.act_fn",
    ],
)
def test_a_hook_inside_a_fused_layer_fires(backbone, name):
    model, seen = make_model(backbone), []
    expected = ours(model)
    model.blocks[0].get_submodule(name).register_forward_hook(lambda *_: seen.append(True))
    assert_same(ours(model), expected)
    assert len(seen) == 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"model.quantization": "int8"}, {"freeze.train_norms": True, "model.new_tokens": ["sky"]}],
    ids=str,
)
def test_a_deep_copy_runs_its_own_layers(backbone, settings):
    model = make_model(backbone, **settings)
    expected, twin = ours(model), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(ours(twin), expected)


@pytest.mark.parametrize("wrapped", [lambda model: model, lora_rm.unwrap], ids=["model", "unwrapped"])
def test_data_parallel_replicas_are_refused(backbone, wrapped, monkeypatch):
    # Only the copying of tensors needs GPUs.
    monkeypatch.setattr(
        "torch.nn.parallel.comm.broadcast_coalesced", lambda tensors, devices: [tensors] * len(devices)
    )
    with pytest.raises(ModelError, match="DistributedDataParallel"):
        torch.nn.parallel.replicate(wrapped(make_model(backbone)), [0, 1], detach=True)


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.to(torch.bfloat16),
        lambda model: model.half(),
        lambda model: lora_rm.unwrap(model).to("cpu", torch.bfloat16),
        lambda model: torch.nn.Sequential(model).double(),
    ],
    ids=["to", "half", "unwrapped", "wrapped"],
)
def test_a_cast_is_refused_and_changes_nothing(backbone, cast):
    model = make_model(backbone, **UNQUANTIZED)
    before = rewards(model)
    with pytest.raises(ModelError, match=r"model\.dtype"):
        cast(model)
    assert torch.equal(rewards(model.to("cpu").float()), before)


@pytest.mark.parametrize(
    "argument", [{"s_aux": torch.ones(4)}, {"is_causal": False}, {"output_attentions": True}], ids=str
)
def test_an_attention_argument_that_would_be_ignored_is_refused(argument):
    qkv = torch.ones(3, 1, 4, 5, 8)
    attention(None, *qkv, None, position_ids=torch.arange(5), s_aux=None, output_attentions=False)
    with pytest.raises(ModelError, match=next(iter(argument))):
        attention(None, *qkv, None, **argument)


def test_a_fused_attention_layer_does_not_swallow_an_argument(backbone):
    model = make_model(backbone)
    model.blocks[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"s_aux": torch.ones(4)}), with_kwargs=True
    )
    with pytest.raises(ModelError, match="s_aux"):
        rewards(model)


def test_a_backbone_that_passes_an_unknown_argument_keeps_the_stock_attention(
    backbone, tmp_path, monkeypatch
):
    forward = transformers.LlamaModel.forward
    monkeypatch.setattr(transformers.LlamaModel, "forward", lambda *a, **k: forward(*a, **k, novelty=1))
    model = make_model(backbone, **UNQUANTIZED)
    assert isinstance(model.collator, PaddedCollator)
    assert_same(ours(model), stock(model, tmp_path))
    with pytest.raises(ConfigError, match="novelty"):
        make_model(backbone, **{"train.packing": "tree"})
