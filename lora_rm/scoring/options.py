"""What `score` is asked to do. It imports nothing heavy, so that a wrong value is refused at once."""

import math
from dataclasses import dataclass
from pathlib import Path

from lora_rm.errors import ConfigError


@dataclass(frozen=True, slots=True)
class Options:
    """The flags of `lora-rm score`."""

    normalize: bool = False
    worst_case: bool = False
    best: bool = False
    pairs: Path | None = None
    min_gap: float = 0.0
    prefix: str = ""
    overwrite_fields: bool = False
    explain: bool = False
    min_reward: float | None = None
    top: float | None = None
    min_probability: float | None = None

    @property
    def filters(self) -> bool:
        return (self.min_reward, self.min_probability, self.top) != (None, None, None)

    def __post_init__(self) -> None:
        if self.min_gap and not (self.pairs and self.min_gap > 0):
            raise ConfigError(f"--min-gap {self.min_gap} must be a positive number, and needs --pairs FILE.")
        if self.top is not None and not 0 < self.top <= 1:
            raise ConfigError(f"--top is {self.top:g}, and must be a share: 0.25 keeps the best quarter.")
        if self.min_reward is not None and math.isnan(self.min_reward):
            raise ConfigError("--min-reward is nan. Give a number.")
        if self.min_probability is not None and not 0 <= self.min_probability <= 1:
            raise ConfigError(f"--min-probability is {self.min_probability:g}. Give 0 to 1, such as 0.8.")
