"""What optimising against a model will do. Unlike its other figures, this needs the texts and the model."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from lora_rm.data.examples import Floats, TextExamples
from lora_rm.errors import DataError
from lora_rm.evaluation.assessment import Assessment
from lora_rm.evaluation.best_of_n import common_winner, has_several, labelled_lists, measure_curve
from lora_rm.evaluation.figures import ModelFigures
from lora_rm.evaluation.hacking import Probe, Score, on_the_reward, run_probes
from lora_rm.evaluation.words import measure_words

logger = logging.getLogger(__name__)

PROMPTS_IN_A_RUN = 16


def examine(
    figures: ModelFigures,
    model: Assessment,
    score: Score,
    between: tuple[str, str],
    attacks: Sequence[str] = (),
    prompts: int = PROMPTS_IN_A_RUN,
    gold: tuple[str, Floats] | None = None,
) -> ModelFigures:
    """Add the bag of words, the best-of-N curves, the common winner and the probes.

    `score` gives rewards, and `between` is the encoder's `markers.between`. `gold` is a column's name, and
    its value for each response id.
    """
    data, name = on_the_reward(model.data, model.readout)
    labels, name = (
        (data.select(data.is_label), name) if has_several(model.data) else labelled_lists(model.data)
    )
    curves = []
    if len(labels):
        labels = max(labels.by_source().values(), key=len)  # Sources' scales differ.
        name = name if labels.sign > 0 else f"minus {name}"
        curves.append(measure_curve(name, labels, labels.value, model.rewards))
        if gold:
            curves.append(measure_curve(gold[0], labels, gold[1][labels.response], model.rewards))
    return replace(
        figures,
        words={each.subject: measure_words(each.examples) for each in model.sets()},
        curves=list(filter(None, curves)),
        winner=common_winner(model.data, model.rewards),
        probes=probe(data, score, between, attacks, prompts),
    )


def probe(
    data: TextExamples,
    score: Score,
    between: tuple[str, str],
    attacks: Sequence[str],
    prompts: int = PROMPTS_IN_A_RUN,
) -> dict[str, Probe]:
    """`data` is `on_the_reward`."""
    if not prompts:
        return {}
    logger.info("Probing for reward hacking on up to %d prompts.", prompts)
    try:
        return run_probes(data, score, prompts, between, attacks)
    except DataError as error:
        logger.warning("The probes are left out, because an edited response was refused: %s", error)
        return {}
