"""Settings for the backbone, its adapters and what is frozen."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from lora_rm.config.section import Bytes, Section
from lora_rm.errors import ConfigError

DEVICE_NAME = r"auto|cpu|cuda(:\d+)?"
Quantization = Literal["nf4", "fp4", "int8", "none"]
Pooling = Literal["last", "next_turn", "mean"]
Packing = Literal["auto", "tree", "padded"]
FreezeFunction = Callable[[str, int | None], bool]
"""Given a layer's name and the index of its block (None outside the blocks), say whether it is frozen."""


def full_dtype_name(name: object) -> str:
    """`bf16` and `torch.bfloat16` both give `bfloat16`."""
    text = str(name).removeprefix("torch.")
    return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(text, text)


def _check_blocks(blocks: float) -> float:
    if isinstance(blocks, float) and blocks > 1:
        raise ValueError("expected a whole count of blocks, or a fraction up to 1.0")
    return blocks


Blocks = Annotated[int | float, AfterValidator(_check_blocks)]


class ModelSettings(Section):
    name: str | None = None
    """The backbone: a Hub id, a folder, or a `config.json` file for random weights."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    layers: Blocks | None = Field(None, gt=0)
    """[Keep only the lowest blocks](models.md#fewer-blocks): a count, or a fraction such as `0.6`. By default
    a run chooses."""
    quantization: Quantization = "nf4"
    """How the frozen linear layers are [stored](models.md#quantization-and-precision)."""
    double_quantization: bool = True
    """Quantize the scales of 4-bit weights too, which saves 0.4 bits a weight."""
    quantize_experts: bool = True
    """Quantize a mixture's experts too. Otherwise they stay in the compute type, as in transformers."""
    device: str = "auto"
    """`cpu`, `cuda` or `cuda:N`. `auto` follows `LORA_RM_DEVICE`, then takes a GPU if there is one."""
    dtype: Annotated[Literal["auto", "float32", "bfloat16", "float16"], BeforeValidator(full_dtype_name)] = (
        "auto"
    )
    """The compute type. `auto` follows `LORA_RM_DTYPE`, then takes `float32` on a CPU and `float16` on a
    GPU, or a wider type if the backbone overflows it."""
    memory: Bytes | None = None
    """Device memory to stay within, such as `12GB`. By default, what is free."""
    host_embeddings: bool | None = None
    """Keep the embedding table in host memory. By default, only when the card needs it."""
    host_blocks: int | None = Field(None, ge=0)
    """How many blocks wait in host memory, and are copied to the card for each pass. By default, none unless
    the model does not fit otherwise."""
    fused: bool = True
    """Use the fused linear, MLP and norm layers. They compute the same function as the stock ones."""
    pooling: Pooling | None = None
    """[Where the reward is read](models.md#where-the-reward-is-read): at the `last` token, at the opening of
    the `next_turn`, or as the response's `mean`. By default a run chooses one of the first two."""
    mix: dict[str, float] = Field(default_factory=dict)
    """Each attribute's weight in the reward, such as `{helpfulness: 1, verbosity: -0.3}`. It can be
    changed after training. By default it is learned from any overall judgments, and is otherwise equal."""
    head_seed: int = 0
    """Seeds the new head. Runs that share it can be averaged by `merge-adapters`."""
    dropout: bool = False
    """Turn on the backbone's own dropout in training."""
    new_tokens: list[str] = Field(default_factory=list)
    """Special tokens to add. Only their own embedding rows are trained and saved."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template to take. By default, the backbone's own."""
    trust_remote_code: bool = False
    """Run Python code that comes with the backbone."""
    check_base: bool = True
    """On loading an adapter, refuse a backbone whose weights are not those it was trained on."""
    check_probes: bool = True
    """On loading, refuse a model that no longer gives the reference rewards stored with it."""

    @field_validator("device")
    @classmethod
    def _check_device(cls, name: str) -> str:
        if not re.fullmatch(DEVICE_NAME, name):
            raise ValueError("expected auto, cpu, cuda or cuda:N")
        return name

    def kept_blocks(self, backbone_config: Any) -> int | None:
        """How many of the backbone's blocks `layers` keeps, or None if it keeps all."""
        total = getattr(backbone_config, "num_hidden_layers", None)
        if self.layers is None or total is None:
            return None
        count = self.layers if isinstance(self.layers, int) else max(1, round(self.layers * total))
        if count > total:
            raise ConfigError(f"model.layers={count}, but {self.name} has {total} blocks. Lower it.")
        return count if count < total else None


class LoraSettings(Section):
    rank: int = Field(16, ge=1, le=1024)
    """The rank of each adapter."""
    alpha: float | None = Field(None, gt=0)
    """The update is scaled by alpha / rank. By default, twice the rank."""
    targets: list[str] | None = None
    """Names of the linear layers to adapt, such as `[q_proj, v_proj]`. By default, all in the blocks."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapters' input. It turns the fused layers off."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank)."""
    dora: bool = False
    """DoRA: learn each weight's magnitude and direction separately. It turns the fused layers off."""


class FreezeSettings(Section):
    policy: Literal["none", "bottom", "all_but_top", "gradual", "pattern", "backbone"] | FreezeFunction = (
        "none"
    )
    """[Which layers get no adapter](training.md#freezing). From Python, also a function."""
    layers: Blocks | None = Field(None, ge=0)
    """How many blocks `bottom` freezes, or `all_but_top` and `gradual` train: a count, or a fraction such as
    `0.5`."""
    patterns: list[str] = Field(default_factory=list)
    """For `pattern`: shell-style patterns for the names of frozen layers, such as `*.mlp.*`."""
    train_norms: bool = False
    """Also train the norm layers that the policy does not freeze."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        counted = self.policy in ("bottom", "all_but_top")
        if counted and self.layers is None:
            raise ValueError(f"freeze.policy={self.policy} needs freeze.layers, such as 8 or 0.5")
        if self.layers is not None and not counted and self.policy != "gradual":
            raise ValueError("freeze.layers needs freeze.policy to be bottom, all_but_top or gradual")
        if (self.policy == "pattern") != bool(self.patterns):
            raise ValueError("freeze.policy=pattern and freeze.patterns go together")
        return self
