import json
import logging
import re
import shutil

import bitsandbytes as bnb
import pytest
import torch
import transformers
from peft.utils.integrations import dequantize_module_weight
from safetensors.torch import load_file, save_file

import lora_rm
from lora_rm.batching.collators import PaddedCollator
from lora_rm.config.model import ModelSettings
from lora_rm.errors import ConfigError, DataError, ModelError
from lora_rm.model import inference
from lora_rm.model.architecture import HYBRID_LAYERS
from lora_rm.model.device import pick_device
from lora_rm.model.kernels.masked_attention import MaskedRuns
from lora_rm.model.quantization import dequantize, quantize, stored_layer
from tests.model.test_parity import sequences_for
from tests.tiny import ARCHITECTURES, make_adapter, make_backbone, make_model

pytestmark = pytest.mark.slow


def rewards(model):
    return model.rewards(model.collator(sequences_for(model))).detach()


def test_loading_draws_no_bar_into_a_log(backbone, capsys):
    make_model(backbone)
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom", "lfm2", "bert"])
def test_left_and_right_padding_agree(architecture, backbone_of):
    model = make_model(backbone_of(architecture))
    batch = PaddedCollator(7)(sequences_for(model)[:-1])
    shifts = (batch.input_ids.shape[1] - batch.lengths).tolist()
    left = [
        torch.stack([row.roll(shift) for row, shift in zip(tensor, shifts, strict=True)])
        for tensor in (batch.input_ids, batch.attention_mask)
    ]
    torch.testing.assert_close(model(*left), rewards(model)[:-1])
    torch.testing.assert_close(model(batch.input_ids, batch.attention_mask), rewards(model)[:-1])


def test_token_values_are_the_rewards_of_prefixes(backbone):
    model = make_model(backbone)
    ids = torch.tensor([[9, 9, 5, 60, 70], [5, 61, 71, 81, 9]])
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 0]])
    values = model.token_values(ids, mask)
    assert (values[mask == 0] == 0).all()
    torch.testing.assert_close(values[0, 3], model(ids[:1, 2:4])[0])
    torch.testing.assert_close(values[1, 3], model(ids[1:, :4])[0])


def test_a_row_of_padding_is_refused(backbone):
    with pytest.raises(DataError, match="attention_mask"):
        make_model(backbone)(torch.ones(2, 3).long(), torch.tensor([[1, 1, 0], [0, 0, 0]]))


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_the_head_computes_in_fp32_under_autocast(architecture, backbone_of):
    model = make_model(backbone_of(architecture), **{"model.dtype": "bfloat16"})
    expected = rewards(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rewards(model), expected)
    assert not torch.equal(expected, expected.bfloat16().float())


def test_a_new_head_is_small_and_as_wide_as_the_last_state(backbone_of):
    head = lora_rm.RewardModel.from_pretrained(backbone_of("opt")).head.weight
    assert head.shape == (1, 16)
    assert 0.5 / 17 < head.std() < 1.5 / 17


def test_dropout_is_off_unless_asked_for(backbone_of):
    quiet = make_model(backbone_of("gpt2")).train()
    assert torch.equal(rewards(quiet), rewards(quiet))
    for settings in ({"model.dropout": True}, {"lora.dropout": 0.5}):
        noisy = make_model(backbone_of("gpt2"), **settings).train()
        assert not torch.equal(rewards(noisy), rewards(noisy))
        assert torch.equal(rewards(noisy.eval()), rewards(noisy))


def test_no_lm_head_or_vision_tower_is_loaded(backbone_of):
    names = [name for name, _ in make_model(backbone_of("gemma3")).named_parameters()]
    assert not [name for name in names if "lm_head" in name or "vision" in name]


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_a_wrapped_model_trains_and_unwraps(backbone):
    model, ids = make_model(backbone), torch.arange(5, 45).view(2, 20)

    def step(module):
        model.zero_grad()
        (found := module(ids)).sum().backward()
        return found, [value.grad for value in model.trained_parameters().values()]

    expected, wrapped = step(model), torch.nn.parallel.DistributedDataParallel(model)
    torch.testing.assert_close(step(wrapped), expected)
    classifier = lora_rm.unwrap(wrapped)
    assert type(classifier) is transformers.LlamaForSequenceClassification
    torch.testing.assert_close(classifier(ids).logits[:, 0], expected[0])


def test_resizing_keeps_the_rewards(backbone):
    model = make_model(backbone)
    before = rewards(model)
    assert model.resize_token_embeddings(410).num_embeddings == 410
    assert torch.equal(rewards(model), before)
    assert model(torch.tensor([[409]])).isfinite().all()


def test_4_bit_weights_are_never_repacked(backbone, monkeypatch):
    monkeypatch.setattr(bnb.nn.modules, "has_avx512bf16", lambda: True)
    model = make_model(backbone, **{"model.fused": False})
    layer = model.blocks[0].self_attn.q_proj
    packed = layer.base_layer.weight.data.clone()
    with torch.no_grad():
        rewards(model)
    assert torch.equal(layer.base_layer.weight.data, packed)
    assert not layer.base_layer.support_avx512bf16_for_cpu
    model.rewards(model.collator(sequences_for(model))).sum().backward()
    assert layer.lora_A["default"].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("quantization", ["nf4", "fp4", "int8"])
def test_dequantize_equals_bitsandbytes(quantization):
    weight = torch.randn(48, 128, generator=torch.Generator().manual_seed(0))
    layer = quantize(weight, quantization)
    if quantization == "int8":
        expected = bnb.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)
    else:
        expected = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    torch.testing.assert_close(dequantize(layer, torch.float32), expected)
    assert 0 < (expected - weight).norm() / weight.norm() < 0.15


@pytest.mark.parametrize("quantization", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(32, 32), (16, 96), (3, 96), (7, 33), (8, 100), (4, 128)])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile a kernel for the odd size.
def test_each_4_bit_weight_gets_the_scale_of_its_own_block(quantization, shape):
    layer = quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), quantization, False)
    packed, state, count = layer.weight.data, layer.weight.quant_state, shape[0] * shape[1]
    codes = torch.cat([packed >> 4, packed & 15], dim=1).flatten()[:count].long()
    expected = (state.code[codes] * state.absmax.repeat_interleave(state.blocksize)[:count]).view(shape)
    torch.testing.assert_close(dequantize(layer, torch.float32), expected)
    torch.testing.assert_close(dequantize_module_weight(layer), expected)
    stored = stored_layer(packed, state.as_dict(packed=True), packed.device)
    torch.testing.assert_close(dequantize(stored, torch.float32), expected)


def test_codes_do_not_depend_on_the_compute_type(backbone):
    wide, narrow = (make_model(backbone, **{"model.dtype": dtype}) for dtype in ("float32", "bfloat16"))
    assert torch.equal(*(model.blocks[0].mlp.up_proj.base_layer.weight.data for model in (wide, narrow)))


@pytest.mark.parametrize("options", [{"load_in_8bit": True}, {"load_in_4bit": True}], ids=["int8", "fp4"])
def test_a_checkpoint_that_is_already_quantized(options, backbone, tmp_path):
    config = transformers.BitsAndBytesConfig(**options)
    transformers.AutoModelForCausalLM.from_pretrained(backbone, quantization_config=config).save_pretrained(
        tmp_path
    )
    transformers.AutoTokenizer.from_pretrained(backbone).save_pretrained(tmp_path)
    model = make_model(tmp_path)
    kind = "int8" if "load_in_8bit" in options else "fp4"
    assert model.config.model.quantization == kind
    fresh = make_model(backbone, **{"model.quantization": kind, "model.double_quantization": False})
    torch.testing.assert_close(rewards(model), rewards(fresh))


@pytest.mark.parametrize("labels", [1, 3])
def test_only_a_one_label_head_is_kept(labels, backbone, tmp_path):
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(backbone, num_labels=labels)
    stock.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(backbone).save_pretrained(tmp_path)
    model = lora_rm.RewardModel.from_pretrained(tmp_path, {"model.dtype": "bfloat16"})
    assert model.has_stored_head == (labels == 1)
    assert torch.equal(model.head.weight, stock.score.weight[:1]) == (labels == 1)


@pytest.mark.parametrize("quantization", ["nf4", "none"])
def test_missing_backbone_weights_are_an_error(quantization, backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "broken")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.up_proj"):
        make_model(folder, **{"model.quantization": quantization})


def test_remote_code_does_not_run_unasked(backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "remote")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "custom.py").write_text("raise SystemExit('it ran')", encoding="utf-8")
    with pytest.raises(ModelError, match=r"model\.trust_remote_code=true"):
        make_model(folder)


def test_encoder_decoders_are_refused(tmp_path):
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="encoder-decoder"):
        make_model(tmp_path)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_bare_config_gives_the_same_random_weights_twice(architecture, backbone_of, tmp_path):
    config = shutil.copy(backbone_of(architecture) / "config.json", tmp_path)
    first = rewards(make_model(config))
    assert first.std() > 0
    assert torch.equal(first, rewards(make_model(config)))


def test_unquantized_experts_are_reported(backbone_of):
    model = make_model(backbone_of("qwen3_moe"), **{"model.quantize_experts": False})
    assert "Quantized: 20%" in " ".join(model.describe())


def test_an_unlisted_architecture_is_padded_and_says_why(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "stablelm", ARCHITECTURES["llama"])
    folder = make_backbone(tmp_path, "stablelm")
    with caplog.at_level(logging.INFO, "lora_rm"):
        model = make_model(folder)
    assert isinstance(model.collator, PaddedCollator)
    assert re.search("exact.*stablelm", caplog.text)
    with pytest.raises(ConfigError, match=r"train\.packing=auto"):
        make_model(folder, **{"train.packing": "tree"})


def test_padding_is_not_explained_for_an_encoder_or_in_scoring(backbone_of, tmp_path, caplog):
    adapter = make_adapter(tmp_path, backbone_of("bloom"))
    caplog.clear()
    with caplog.at_level(logging.INFO, "lora_rm"):
        make_model(backbone_of("bert"))
        lora_rm.load(adapter)
    assert caplog.messages == []


def test_a_kind_of_layer_that_cannot_take_a_tree_is_named(backbone_of, monkeypatch):
    """As if transformers had renamed the class. In 16 bits the probe would not notice the leak."""
    monkeypatch.delitem(HYBRID_LAYERS, "Lfm2ShortConv")
    with pytest.raises(ConfigError, match="conv layers"):
        make_model(backbone_of("lfm2"), **{"train.packing": "tree"})


def test_the_probe_catches_a_tree_that_leaks(backbone, monkeypatch):
    expected = rewards(make_model(backbone))
    monkeypatch.setattr(MaskedRuns, "_mask", lambda *_: None)
    model = make_model(backbone)
    assert isinstance(model.collator, PaddedCollator)
    torch.testing.assert_close(rewards(model), expected)


def test_a_backbone_that_reads_its_padding_is_not_padded(backbone_of, monkeypatch):
    expected = rewards(make_model(backbone_of("bert")))
    forward = transformers.BertModel.forward
    monkeypatch.setattr(
        transformers.BertModel, "forward", lambda *a, **k: forward(*a, **{**k, "attention_mask": None})
    )
    model = make_model(backbone_of("bert"))
    assert model.equal_lengths_only
    torch.testing.assert_close(rewards(model), expected)


def test_scoring_splits_a_batch_that_runs_out_of_memory(backbone, monkeypatch):
    model = make_model(backbone)
    expected, real = rewards(model), model.outputs

    def limited(batch):
        if len(batch.sequences) > most:
            raise torch.OutOfMemoryError
        return real(batch)

    monkeypatch.setattr(model, "outputs", limited)
    most = 2
    values = inference.compute_values(model, sequences_for(model), 10_000)
    assert values[:, 0] == pytest.approx(expected, abs=1e-5)
    most = 0
    with pytest.raises(DataError, match=r"data\.max_length"):
        inference.compute_values(model, sequences_for(model), 10_000)


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_wrong_device_names_its_setting(device, monkeypatch):
    monkeypatch.setenv("LORA_RM_DEVICE", device)
    with pytest.raises(ConfigError, match=f"LORA_RM_DEVICE={device}"):
        pick_device(ModelSettings())


def test_constants_are_not_rounded_to_the_stored_type(backbone_of, tmp_path):
    folder = shutil.copytree(backbone_of("gemma2"), tmp_path / "narrow")
    tensors = {key: value.bfloat16() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert make_model(folder).get_input_embeddings().embed_scale.item() == pytest.approx(32**0.5)


def test_weights_in_the_old_pickle_format(backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(backbone / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    torch.testing.assert_close(rewards(make_model(folder)), rewards(make_model(backbone)))
    torch.save([1, 2], folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="state_dict"):
        make_model(folder)


def test_a_token_without_an_embedding_is_refused(backbone):
    with pytest.raises(DataError, match=r"400 .*model\.new_tokens"):
        make_model(backbone)(torch.tensor([[5, 400]]))


def test_mean_pooling_needs_a_response_in_every_row(backbone):
    model = make_model(backbone, **{"model.pooling": "mean"})
    with pytest.raises(DataError, match="each row"):
        model(torch.ones(2, 2).long(), response_mask=torch.tensor([[0, 1], [0, 0]]))


@pytest.mark.parametrize("architecture", ["gemma2", "gpt2", "bloom"])
def test_host_embeddings_give_the_same_rewards(architecture, backbone_of):
    host = make_model(backbone_of(architecture), **{"model.host_embeddings": True})
    assert torch.equal(rewards(host), rewards(make_model(backbone_of(architecture))))
