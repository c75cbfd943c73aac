"""What comes before the first step: frozen features, the first evaluation and the warm start."""

import logging
import time

from lora_rm.training.forward import Features, ids_by_prompt
from lora_rm.training.trainer import Trainer
from lora_rm.training.warm_start import draw_sample, read_sample, warm_start

logger = logging.getLogger(__name__)

_FEWEST_COMPARISONS = 256
_SHARE_OF_DEADLINE = 1 / 3


def _trains_only_the_head(trainer: Trainer) -> bool:
    only_head = trainer.stepper.parameters.keys() == trainer.model.head_parameters().keys()
    return only_head and trainer.model.linear_head is not None and not trainer.config.model.dropout


def _read_held_out(trainer: Trainer) -> None:
    store, forward = trainer.data.eval, trainer.forward
    if store and not trainer.eval_features and forward.can_keep_features(len(store.lengths)):
        started = time.perf_counter()
        trainer.eval_features = forward.features(store, ids_by_prompt(store.comparisons), "Evaluating")
        seconds = trainer.since(started)
        trainer.state.eval_seconds += seconds
        trainer.state.last_eval_seconds = 0.0 if _trains_only_the_head(trainer) else seconds


def keep_frozen_features(trainer: Trainer) -> None:
    """When only the head trains, run the backbone once over everything, and never again."""
    if not _trains_only_the_head(trainer):
        return
    _read_held_out(trainer)
    store, forward, settings = trainer.data.train, trainer.forward, trainer.config.train
    # A run that ends within its first epoch would not use them all.
    if trainer.pace.total_steps * settings.batch_size < len(store) or settings.max_time:
        return
    if not forward.can_keep_features(len(store.lengths)):
        logger.info("The frozen features are too many to keep in memory, so each step computes its own.")
        return
    started = time.perf_counter()
    trainer.stepper.features = forward.features(store, ids_by_prompt(store.comparisons), "Reading the data")
    trainer.state.warm_start_seconds += trainer.since(started)


def _wants_warm_start(trainer: Trainer, head_is_new: bool) -> bool:
    if not trainer.config.train.warm_start:
        return False
    if not head_is_new:
        logger.info("No warm start: the head is already trained, and is kept.")
    elif trainer.model.linear_head is None:
        logger.info("No warm start: this architecture's head is not a single linear layer.")
    return head_is_new and trainer.model.linear_head is not None


def open_run(trainer: Trainer) -> None:
    """One pass over the held-out data serves the evaluations before and after the warm start."""
    head_is_new = not trainer.model.has_stored_head
    warms = _wants_warm_start(trainer, head_is_new)
    if warms:
        _read_held_out(trainer)
    # Weights that the user's own loss has never touched are not the model that was asked for.
    may_win = not callable(trainer.config.loss.kind)
    trainer.evaluate("initial", competes=may_win and not head_is_new)
    if warms:
        started = time.perf_counter()
        _fit_head(trainer)
        trainer.state.warm_start_seconds += trainer.since(started)
        if trainer.state.warm_start:
            trainer.evaluate("warm_start", competes=may_win)
    if not _trains_only_the_head(trainer):
        trainer.eval_features = None


def _fit_head(trainer: Trainer) -> None:
    settings, store, started = trainer.config.train, trainer.data.train, time.perf_counter()
    features: Features | None = trainer.stepper.features
    # Features that are kept anyway cost nothing. Otherwise a short run gets a short warm start.
    most_sequences = settings.warm_start_sequences * (8 if features else 1)
    most_comparisons = max(trainer.pace.total_steps * settings.batch_size, _FEWEST_COMPARISONS)
    sample = draw_sample(store, trainer.pace.first_epoch(), most_sequences, most_comparisons)

    def out_of_time() -> bool:
        return (
            settings.max_time is not None and trainer.since(started) > settings.max_time * _SHARE_OF_DEADLINE
        )

    if features is None:
        sample, features = read_sample(trainer.forward, store, sample, out_of_time)
    trainer.state.warm_start = warm_start(trainer.forward, store, sample, features, trainer.config.loss)
