"""The backbones that `plan` lists and that the recipes name. Built-in shapes spare a download."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache

from lora_rm.config.loading import load_config
from lora_rm.config.model import ModelSettings
from lora_rm.config.schema import Config
from lora_rm.data.splits import EarlierSplit
from lora_rm.data.store import PreparedData, prepare_data
from lora_rm.diagnostics.shapes import SHAPES, write_shape
from lora_rm.text.tokenizer import byte_tokenizer, load_encoder

logger = logging.getLogger(__name__)

BYTES_A_TOKEN = 4
"""Stands in for the backbones' tokenizers, which would have to be downloaded."""
# Real templates spend about five tokens on a message.
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}{{ message.role }} then wrote:\n{{ message.reasoning_content }}"
    "{{ message.content }}{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}</s>"
    "{% endfor %}"
)


class Backbone(NamedTuple):
    shape: str
    is_reward_model: bool = False
    context: int = 40960
    changes: Mapping[str, Any] = {}
    """Where its config differs from the shape's."""


_MINILM = {"model_type": "bert", "vocab_size": 30522, "num_hidden_layers": 6, "hidden_size": 384}
_MINILM |= {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 32}
_360M = {"num_hidden_layers": 32, "hidden_size": 960, "intermediate_size": 2560}
_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5}
# The smallest first.
BACKBONES = {
    "sentence-transformers/all-MiniLM-L6-v2": Backbone("135m", context=512, changes=_MINILM),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Backbone("135m", context=8192),
    "HuggingFaceTB/SmolLM2-360M-Instruct": Backbone("135m", context=8192, changes=_360M),
    "Skywork/Skywork-Reward-V2-Qwen3-0.6B": Backbone("0.6b", is_reward_model=True),
    "Skywork/Skywork-Reward-V2-Qwen3-1.7B": Backbone("1.7b", is_reward_model=True),
    "Skywork/Skywork-Reward-V2-Qwen3-4B": Backbone("4b", is_reward_model=True),
    "Qwen/Qwen3-4B": Backbone("4b"),
    "Skywork/Skywork-Reward-V2-Qwen3-8B": Backbone("8b", is_reward_model=True),
    "Qwen/Qwen3-8B": Backbone("8b"),
    "Qwen/Qwen3-14B": Backbone("14b"),
    "Qwen/Qwen3-30B-A3B": Backbone("30b-a3b"),
    "Qwen/Qwen3-32B": Backbone("32b"),
}
_LARGEST_FOR_A_CPU = "Skywork/Skywork-Reward-V2-Qwen3-0.6B"


def blocks_of(name: str) -> int:
    backbone = BACKBONES[name]
    return int(backbone.changes.get("num_hidden_layers", SHAPES[backbone.shape][2]))


def names_for(is_cpu: bool, longest: int) -> list[str]:
    """Without the small ones that would cut the longest sequence short."""
    names = list(BACKBONES)
    border = names.index(_LARGEST_FOR_A_CPU)
    if not is_cpu:
        return names[border:]
    return [*(name for name in names[:border] if BACKBONES[name].context >= longest), names[border]]


def downloaded(settings: ModelSettings) -> Path | None:
    """A backbone's folder in the Hub's cache. By its name, each file that it lacks would be asked for."""
    name, revision = str(settings.name), settings.revision
    found = [
        try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "tokenizer.json")
    ]
    return Path(str(found[0])).parent if all(isinstance(each, str) for each in found) else None


def with_stand_in(config: Config, name: str, scratch: Path) -> Config:
    backbone = BACKBONES[name]
    changes = {**backbone.changes, "max_position_embeddings": backbone.context}
    if backbone.is_reward_model:
        changes |= {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1}
    folder = write_shape(backbone.shape, scratch / name, weights=False, **changes)
    return load_config(None, dict(config), {"model.name": folder})


def read_as_bytes(
    config: Config, scratch: Path, earlier: EarlierSplit | None, may_cross_validate: bool
) -> PreparedData:
    """The data, with an id for each byte."""
    tokens = config.data.max_length
    if config.model.name:
        tokens = min(tokens, BACKBONES[config.model.name].context)
    limit = BYTES_A_TOKEN * tokens
    logger.info(
        "Reading the data as bytes, %d to a token, so that data.max_length counts as %d.",
        BYTES_A_TOKEN,
        limit,
    )
    folder = write_shape("tiny", scratch / "bytes", weights=False, max_position_embeddings=limit)
    byte_tokenizer(_TEMPLATE, pad_token="<pad>", eos_token="</s>").save_pretrained(folder)
    settings = config.data.changed(max_length=limit)
    encoder = load_encoder(ModelSettings(name=str(folder)))
    return prepare_data(settings, encoder, config.train.seed, earlier, may_cross_validate=may_cross_validate)
