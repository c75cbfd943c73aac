"""Settings for what training minimises."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from lora_rm.config.section import Section

LossFunction = Callable[[Any, Any, Any, Any], Any]
"""Given tensors of chosen rewards, rejected rewards, probabilities and margins, one loss a comparison."""


class LossSettings(Section):
    kind: Literal["bradley_terry", "hinge", "plackett_luce"] | LossFunction = "bradley_terry"
    """On a ranking, `bradley_terry` and `hinge` take all pairs. From Python, also a function."""
    margin: float = Field(0.0, ge=0)
    """Added to the margin of every comparison that is not a tie."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of labels taken to be the wrong way round."""
    centering: float = Field(0.001, ge=0)
    """The weight of (chosen + rejected)², which keeps rewards near zero."""
    length_penalty: float = Field(0.0, ge=0)
    """The weight of a penalty on giving the longer response the higher reward."""
