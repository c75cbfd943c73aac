"""All settings together, and the names and types of their keys."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NoReturn, get_args, get_origin

from pydantic import BaseModel, Field

from lora_rm.config.data import DataSettings
from lora_rm.config.model import FreezeSettings, LoraSettings, ModelSettings
from lora_rm.config.section import Section, options
from lora_rm.config.train import LossSettings, TrainSettings
from lora_rm.errors import ModelError

_NOT_FOR_TRAINER = (
    "A RewardModel cannot train under transformers.Trainer or trl.RewardTrainer, which need a transformers "
    "model. Use lora_rm.train(model=NAME, data=dataset, learning_rate=...), which takes their data sets and "
    "keywords, or a plain PyTorch loop as in examples/own_loop.py."
)
_ABOUT_STEPS = (
    *("lora.", "freeze.layers", "freeze.patterns", "freeze.train_norms", "model.new_tokens", "loss.kind"),
    *("train.max_steps", "train.batch_size", "train.learning_rate", "train.head_learning_rate"),
    *("train.schedule", "train.warmup", "train.betas", "train.weight_decay", "train.max_grad_norm"),
    *("train.eval_every", "train.early_stopping", "train.best_by"),
)


class Config(Section):
    model: ModelSettings = Field(default_factory=ModelSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    freeze: FreezeSettings = Field(default_factory=FreezeSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    loss: LossSettings = Field(default_factory=LossSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    output: str | None = None
    """The run folder."""

    def leaves_steps_open(self) -> bool:
        """Whether a run may go without steps. A user who says how to take them gets them."""
        if self.train.epochs is not None:
            return self.train.epochs == 0 and not self.train.max_steps
        default, keys = Config(), [key for key in known_keys() if key.startswith(_ABOUT_STEPS)]
        return self.freeze.policy in ("none", "backbone") and all(
            self.get(key) == default.get(key) for key in keys
        )

    # These are also a RewardModel's `config`, which transformers' Trainer writes to and TRL's reads from.
    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Config.model_fields:
            raise ModelError(_NOT_FOR_TRAINER)
        super().__setattr__(name, value)

    @property
    def num_labels(self) -> NoReturn:
        raise AttributeError(_NOT_FOR_TRAINER)


def is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def annotation_of(key: str, parent: Any = Config) -> Any:
    """The type of a dotted key, or Any where the schema does not say."""
    for option in options(parent):
        if get_origin(option) in (dict, Mapping):
            return get_args(option)[1]
        if get_origin(option) is list:
            return annotation_of(key, get_args(option)[0])
        first, _, rest = key.partition(".")
        if is_section(option) and first in option.model_fields:
            found = option.model_fields[first].annotation
            return annotation_of(rest, found) if rest else found
    return Any


def takes_text(key: str) -> bool:
    return set(options(annotation_of(key))) <= {str, type(None)}


@cache
def known_keys(section: type[BaseModel] = Config) -> list[str]:
    """Every dotted key."""
    keys = []
    for name, field in section.model_fields.items():
        inner: Any = field.annotation
        keys += [f"{name}.{key}" for key in known_keys(inner)] if is_section(inner) else [name]
    return keys
