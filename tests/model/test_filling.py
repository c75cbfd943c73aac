"""Loading checkpoints, against what transformers and bitsandbytes make of them."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import tokenization_auto

import lora_rm
from lora_rm.artifacts.weights import list_tensors
from lora_rm.config.loading import load_config
from lora_rm.config.model import ModelSettings
from lora_rm.errors import ModelError
from lora_rm.model.architecture import classifier_class, is_linear, read_config
from lora_rm.model.backbone import load_backbone
from lora_rm.model.quantization import dequantize, is_quantized
from lora_rm.model.stored_weights import TEXT_TOWER_KEYS
from lora_rm.planning.memory import held_bytes
from lora_rm.planning.plan import make_plan
from lora_rm.text.tokenizer import load_encoder
from tests.layouts import LAYOUTS, add_holes, publish, write_small_files
from tests.model.test_reward_model import rewards
from tests.tiny import ARCHITECTURES, PAIRS, make_adapter, make_backbone, make_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "falcon", "gptj"])
def test_a_bf16_checkpoint_loads_as_in_transformers(architecture, tmp_path, monkeypatch):
    # Falcon's layers are a subclass of nn.Linear, which bitsandbytes is not given.
    monkeypatch.setitem(ARCHITECTURES, "falcon", ARCHITECTURES["bloom"])
    # GPT-J computes its table of positions in the default type.
    monkeypatch.setitem(ARCHITECTURES, "gptj", {**ARCHITECTURES["gpt2"], "rotary_dim": 4})
    monkeypatch.setattr("lora_rm.artifacts.weights._PIECE_VALUES", 1000)
    file = make_backbone(tmp_path, architecture) / "model.safetensors"
    # Qwen3.5 is published with some vectors in fp32.
    tensors = {key: value.bfloat16() if value.dim() > 1 else value for key, value in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    settings = ModelSettings(name=str(tmp_path), dtype="bfloat16", quantize_experts=False)
    loaded = load_backbone(settings)
    ours, layout = loaded.classifier, loaded.architecture

    outside = [
        name for name, layer in ours.named_modules() if is_linear(layer) and layout.block_of(name) is None
    ]
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        llm_int8_skip_modules=outside,
    )
    config = read_config(settings)
    stock = classifier_class(config, settings).from_pretrained(
        tmp_path, config=config, dtype=torch.bfloat16, quantization_config=nf4, key_mapping=TEXT_TOWER_KEYS
    )

    def contents(model):
        tensors = dict(model.named_buffers()) | dict(model.named_parameters())
        for name, layer in model.named_modules():
            if is_quantized(layer):
                tensors[f"{name}.dequantized"] = dequantize(layer, torch.float32)
        return {name: tensor.data for name, tensor in tensors.items() if not layout.in_head(name)}

    torch.testing.assert_close(contents(ours), contents(stock), atol=0, rtol=0)


@pytest.mark.parametrize("name", [name for name, layout in LAYOUTS.items() if layout.skipped])
def test_the_stored_tensors_say_which_layers_are_quantized(name, tmp_path):
    folder = publish(tmp_path / "dynamic", LAYOUTS[name])
    twin = publish(tmp_path / "twin", LAYOUTS[name], dequantized=True)
    model = make_model(folder)
    blocks = model.blocks
    assert [is_quantized(block.mlp.up_proj.base_layer) for block in blocks] == [True, False, True, True]
    attention = blocks[3].self_attn
    assert not is_quantized(attention.q_proj.base_layer)
    assert is_quantized(attention.o_proj.base_layer)
    torch.testing.assert_close(rewards(model), rewards(make_model(twin, **{"model.quantization": "none"})))

    plan = make_plan(load_config(None, {"model.name": folder, "lora.rank": 4}))
    planned = sum(plan.parts[part] for part in ("weights", "embeddings", "adapters"))
    # Each quantized layer also has a table of 1 KiB, which matters only at this size.
    assert held_bytes(model) == pytest.approx(planned, rel=0.03)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_plan_downloads_no_weights_to_learn_which_are_quantized(sharded, tmp_path, monkeypatch):
    folder = publish(tmp_path, LAYOUTS["unsloth-gemma3"])
    places = dict.fromkeys(load_file(folder / "model.safetensors"), "model.safetensors")
    (index := folder / "index.json").write_text(json.dumps({"weight_map": places}), encoding="utf-8")
    expected = make_plan(load_config(None, {"model.name": folder})).parts

    def download(name, file, **_):
        assert file == "model.safetensors.index.json"
        return index if sharded else None

    monkeypatch.setattr("lora_rm.model.placement.model_name", lambda _: "unsloth/dynamic")
    monkeypatch.setattr("lora_rm.artifacts.weights.cached_file", download)
    monkeypatch.setattr("lora_rm.artifacts.weights.file_exists", lambda *_, **__: not sharded)
    header = SimpleNamespace(weight_map=places)
    monkeypatch.setattr("lora_rm.artifacts.weights.get_safetensors_metadata", lambda *_, **__: header)
    assert make_plan(load_config(None, {"model.name": folder})).parts == expected


@pytest.mark.parametrize("name", ["skywork-qwen3", "skywork-llama"])
def test_a_published_reward_model_gives_its_own_rewards(name, tmp_path):
    folder, pair = publish(tmp_path, LAYOUTS[name]), PAIRS[0]
    chat = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair["chosen"]}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(chat, return_tensors="pt", date_string="01 Jan 2025")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    (reward,) = lora_rm.load(folder).score(pair["prompt"], [pair["chosen"]])
    assert reward == pytest.approx(stock(**inputs).logits.item(), abs=1e-5)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_reward_model_whose_head_was_quantized_too_keeps_it(bits, tmp_path):
    folder = publish(tmp_path / "plain", LAYOUTS["skywork-llama"])
    quantization = transformers.BitsAndBytesConfig(**{bits: True}, llm_int8_skip_modules=["lm_head"])
    transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, quantization_config=quantization, device_map="cpu"
    ).save_pretrained(tmp_path / "quantized")
    assert not load_file(tmp_path / "quantized/model.safetensors")["score.weight"].is_floating_point()
    plain, loaded = (
        load_backbone(ModelSettings(name=str(tmp_path / each))) for each in ("plain", "quantized")
    )
    assert loaded.has_head
    assert torch.cosine_similarity(plain.classifier.score.weight, loaded.classifier.score.weight) > 0.98


def test_a_fine_tune_that_repeats_its_towers_name_loads(tmp_path):
    file = publish(tmp_path, LAYOUTS["qwen3.5"]) / "model.safetensors"
    expected, tower = rewards(make_model(tmp_path)), "language_model."
    tensors = {key.replace(tower, 3 * tower): value.clone() for key, value in load_file(file).items()}
    save_file(tensors, file, {"format": "pt"})
    assert torch.equal(rewards(make_model(tmp_path)), expected)


def test_a_file_larger_than_memory_loads_merges_and_scores(tmp_path):
    base = publish(tmp_path / "base", LAYOUTS["gemma4"])
    expected = rewards(make_model(base))
    # 512 GiB that no text tower needs. Linux refuses a private map of more than its memory and swap.
    add_holes(base / "model.safetensors", {"model.audio_tower.weight": [2**26, 2**12]})
    assert torch.equal(rewards(make_model(base)), expected)
    adapter = make_adapter(tmp_path / "adapter", base)
    merged = lora_rm.merge_adapters(adapter, tmp_path / "merged", dtype="float32")
    found, wanted = (lora_rm.load(each).score("Why?", ["Because.", "No."]) for each in (merged, adapter))
    assert found == pytest.approx(wanted, abs=1e-4)


def test_a_plan_allocates_no_table_however_large(tmp_path):
    write_small_files(tmp_path, LAYOUTS["gemma4"].sized(vocab_size_per_layer_input=2**32))
    assert make_plan(load_config(None, {"model.name": tmp_path})).parts["weights"] > 2**40


def test_mistral_keeps_its_template_where_mistral_common_is_installed(tmp_path, monkeypatch):
    folder = publish(tmp_path, LAYOUTS["mistral"])
    (folder / "tekken.json").write_text("{}", encoding="utf-8")
    monkeypatch.setitem(tokenization_auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr(
        "transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True
    )
    theirs = SimpleNamespace(from_pretrained=lambda *_, **__: "mistral-common's tokenizer")
    stock = tokenization_auto.tokenizer_class_from_name
    monkeypatch.setattr(
        tokenization_auto,
        "tokenizer_class_from_name",
        lambda name: theirs if name == "MistralCommonBackend" else stock(name),
    )
    assert transformers.AutoTokenizer.from_pretrained(folder) == "mistral-common's tokenizer"
    assert "[INST]" in load_encoder(ModelSettings(name=str(folder))).tokenizer.chat_template


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    file = make_backbone(tmp_path) / "model.safetensors"
    stored = list_tensors([file])
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ModelError, match=r"model\.safetensors is damaged"):
        make_model(tmp_path)
    with pytest.raises(ModelError, match="ends within"):
        max(stored.values(), key=lambda tensor: tensor.offset).read()
