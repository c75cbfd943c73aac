"""The callback that shows a run's progress and its evaluations."""

import logging
from collections import deque
from collections.abc import Mapping
from typing import Any

from lora_rm.display import clock_time, format_bytes, progress_logger, show_progress
from lora_rm.figures import number, percent
from lora_rm.metrics import mean
from lora_rm.training.closing import held_out_lines
from lora_rm.training.events import Event

logger = logging.getLogger(__name__)

_SMOOTHED_STEPS = 20
_STAGES = {"initial": "before training", "warm_start": "after the warm start"}


def _mean(steps: deque[Mapping[str, Any]], key: str) -> float:
    return mean([step[key] for step in steps if step[key] is not None])


class RunProgress:
    def __init__(self) -> None:
        self._steps: deque[Mapping[str, Any]] = deque(maxlen=_SMOOTHED_STEPS)
        self._progress = 0.0
        self._noun, self._has_comparisons = "comparisons", True

    def __call__(self, event: Event) -> None:
        metrics = event.metrics
        if event.kind == "start":
            self._progress, self._has_comparisons = metrics["progress"], bool(metrics["data"]["comparisons"])
            self._noun = "examples" if metrics["data"].get("labels") else "comparisons"
        elif event.kind == "work":
            if not metrics["done"]:
                self._report_work = progress_logger(metrics["task"], metrics["total"])
            else:
                self._report_work(metrics["done"])
        elif event.kind == "step":
            self._show_step(event)
        elif event.kind == "eval":
            when = _STAGES.get(metrics["stage"], f"at step {event.step:,}")
            for line in held_out_lines(f"Held out {when}", metrics):
                logger.info("%s", line)

    def _show_step(self, event: Event) -> None:
        steps, progress = self._steps, event.metrics["progress"]
        steps.append(event.metrics)
        # From the last step's progress, not from the steps planned, since train.max_time can shorten a run.
        steps_left = (1 - progress) / (progress - self._progress)
        self._progress = progress
        seconds = max(_mean(steps, "step_seconds"), 1e-9)
        quality = f"loss {number(_mean(steps, 'loss'))}"
        if self._has_comparisons:
            quality += f", accuracy {percent(_mean(steps, 'accuracy'))}"
        figures = (
            f"{quality}, "
            f"{_mean(steps, 'comparisons') / seconds:,.2f} {self._noun}/s, "
            f"{format_bytes(event.metrics['peak_memory_bytes'])}, {clock_time(steps_left * seconds)} left"
        )
        label = f"Step {event.step:,}/{event.step + round(steps_left):,}"
        show_progress(label, progress, figures, always=len(steps) == 1 or progress == 1)
