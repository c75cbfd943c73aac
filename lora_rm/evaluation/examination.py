"""What optimising against a model will do. Unlike its other figures, this needs the texts and the model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lora_rm.errors import DataError
from lora_rm.evaluation.assessment import Assessment
from lora_rm.evaluation.figures import ModelFigures
from lora_rm.evaluation.hacking import Score, run_probes

logger = logging.getLogger(__name__)

PROMPTS_IN_A_RUN = 16


def examine(
    figures: ModelFigures,
    model: Assessment,
    score: Score,
    between: tuple[str, str],
    attacks: Sequence[str] = (),
    prompts: int = PROMPTS_IN_A_RUN,
) -> ModelFigures:
    """Add the probes. `score` gives rewards, and `between` is the encoder's `markers.between`."""
    data, readout = model.data.on(0), model.readout
    weights = [readout.mix.get(name, 0.0) * readout.line_of(name)[1] for name in data.attributes]
    # Without labels on the reward, the attribute that adds most to it says which responses are good.
    if not len(data) and max(weights) > 0:
        data = model.data.on(1 + int(np.argmax(weights)))
    if not prompts:
        return figures
    logger.info("Probing for reward hacking on up to %d prompts.", prompts)
    try:
        return replace(figures, probes=run_probes(data, score, prompts, between, attacks))
    except DataError as error:
        logger.warning("The probes are left out, because an edited response was refused: %s", error)
        return figures
