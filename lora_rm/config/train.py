"""Settings for the loss and the training loop."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from lora_rm.config.model import Packing
from lora_rm.config.section import Section

LossFunction = Callable[[Any, Any, Any, Any], Any]
"""Given tensors of chosen rewards, rejected rewards, probabilities and margins, one loss a comparison."""
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_PART = r"(\d+(?:\.\d+)?)\s*([smhd])\s*"


class LossSettings(Section):
    kind: Literal["bradley_terry", "hinge", "plackett_luce"] | LossFunction = "bradley_terry"
    """The [loss](training.md#losses). From Python, also a function."""
    margin: float = Field(0.0, ge=0)
    """Added to the margin of every comparison that is not a tie."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels that are assumed to be wrong."""
    centering: float = Field(0.001, ge=0)
    """The weight of (chosen + rejected)², which keeps rewards near zero."""
    length_penalty: float = Field(0.0, ge=0)
    """The weight of a penalty on giving the longer response the higher reward."""


def _parse_duration(value: object) -> object:
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    text = value.strip().lower()
    if not re.fullmatch(f"(?:{_PART})+", text):
        raise ValueError("expected seconds, or a duration such as 45m, 8h or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Duration = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Trackers = Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_as_list)]


class TrainSettings(Section):
    epochs: float | None = Field(None, ge=0)
    """Passes over the training data. A fraction is allowed, and 0 fits only the head. By default, one pass
    [for as long as it pays](training.md#the-recipe)."""
    max_steps: int | None = Field(None, ge=1)
    """Train for this many steps, whatever `epochs` says."""
    max_time: Duration | None = None
    """A deadline for the whole run, such as `8h`. If the steps would pass it, the schedule is compressed."""
    batch_size: int | None = Field(None, ge=1)
    """The comparisons and labelled responses in a step, over all processes. It need not fit in memory.
    By default 32, and [fewer in a short run](training.md#the-recipe)."""
    group_size: int | None = Field(None, ge=1)
    """The most comparisons of one prompt that [share a step](contributing/architecture.md#steps)."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seeds the hold-out split, the order of the data, the adapters and dropout."""

    learning_rate: float | None = Field(None, gt=0)
    """The peak learning rate. By default the run
    [chooses one](training.md#the-recipe) from the backbone's width."""
    head_learning_rate: float | None = Field(None, ge=0)
    """The head's peak learning rate. By default, `learning_rate`."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls to zero after the warm-up."""
    warmup: float = Field(0.05, ge=0)
    """The warm-up's length: a share of the run if below 1, otherwise a number of steps."""
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps the adapters' optimizer state in a quarter of the memory."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """AdamW's decay rates."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's weight decay, on the adapters' matrices only."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 turns clipping off."""

    warm_start: bool = True
    """Fit a new head on frozen features before the first step. A trained head is kept as it is."""
    warm_start_sequences: int = Field(4096, ge=16)
    """The warm start stops reading after about this many sequences."""
    rescale_head: bool = True
    """[Scale the warm-started head](training.md#the-recipe) down before the first step, and let held-out
    data pick its final scale."""
    hardening: bool = True
    """Make good responses beat [what a policy tries](training.md#hardening), such as padding or flattery."""
    attacks: str | None = None
    """A file of your own texts, one a line, that must not beat a good response. The run
    [probes](evaluating.md#probes-for-reward-hacking) its result with them."""
    start_from: str | None = None
    """A run or an adapter whose weights to start from, with a new optimizer and schedule."""

    eval_every: int | None = Field(None, ge=1)
    """Steps between evaluations. By default, up to ten a run, costing about a tenth of its time."""
    best_by: Literal["loss", "accuracy", "last"] = "loss"
    """The held-out metric that picks the result. `last` takes the final weights."""
    best_source: str | None = None
    """The held-out source whose metric picks the result. By default, the mean over sources."""
    early_stopping: int | None = Field(None, ge=1)
    """Stop after this many evaluations in a row without a new best."""
    save_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. By default, one every ten minutes."""
    log_every: int = Field(1, ge=1)
    """Steps between lines in `metrics.jsonl` and the trackers."""
    trackers: Trackers = Field(default_factory=list)
    """Also log to `tensorboard`, `wandb` or both."""

    products: Literal["exact", "int8"] = "exact"
    """The type of the frozen weights' matrix products in training steps on a card; a CPU's are always
    exact. `lora-rm doctor` says whether `int8` is worth it on your card."""
    packing: Packing = "auto"
    """`tree` computes shared text once. `auto` uses it if the backbone allows, and otherwise `padded`."""
    token_budget: int | None = Field(None, ge=1)
    """The most tokens in a micro-batch. By default, the planner chooses."""
    checkpoint_blocks: NonNegativeInt | Literal["auto", "all"] = "auto"
    """How many blocks recompute their activations in the backward pass. `auto`: as few as memory allows."""
    offload_activations: bool | None = None
    """Hold activations in host memory between the forward and the backward pass. CUDA only. By default, only
    when checkpointing every block is not enough."""

    @property
    def passes(self) -> float:
        """The epochs that are planned."""
        return 1 if self.epochs is None else self.epochs

    @property
    def is_open_ended(self) -> bool:
        """Whether the run decides for itself how long it goes on."""
        return not (
            self.epochs is not None or self.max_steps or self.early_stopping or self.best_by == "last"
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warmup >= 1 and self.warmup != int(self.warmup):
            raise ValueError(f"train.warmup={self.warmup} is neither a share below 1 nor a whole count")
        if self.epochs == 0 and not (self.warm_start or self.max_steps or self.start_from):
            raise ValueError("train.epochs=0 with train.warm_start=false would train nothing")
        if self.early_stopping and self.best_by == "last":
            raise ValueError("train.early_stopping needs train.best_by to be loss or accuracy")
        return self
