"""A run's held-out figures in a line, and the few lines that close it, on the console and in a notebook."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lora_rm.artifacts.run_folder import ADAPTER, REPORT
from lora_rm.display import format_bytes, shell_word
from lora_rm.figures import Agreement, first_line, read_agreements

logger = logging.getLogger(__name__)


def log_warnings(summary: Mapping[str, Any]) -> None:
    """A program may never look at the summary."""
    for warning in summary["warnings"]:
        logger.warning("%s", warning)


@contextmanager
def without_logged_warnings() -> Iterator[None]:
    """For a caller that will show `closing_lines`, which have them all."""
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False


def held_out_lines(title: str, stored: Mapping[str, Any]) -> list[str]:
    """Of an evaluation in the log or the summary: one line, and one more for each of several sources."""
    sources, found = stored["sources"], read_agreements(stored)
    if len(sources) == 1:
        return [f"{title}: {_brief(stored['loss'], found)}"]
    shared = [each for each in found if not each.subject.source]
    lines = [f"  {name}: {_brief(own['loss'], read_agreements(own))}" for name, own in sources.items()]
    return [f"{title}: {_brief(stored['loss'], shared)}", *lines]


def _brief(loss: float | None, found: list[Agreement]) -> str:
    parts = ["loss n/a" if loss is None else f"loss {loss:.3f}"]
    for each in found:
        metric = each.subject.metric
        parts.append(f"{each.subject.attribute} {metric.name} {metric.show(each.figure.value)}".lstrip())
    return ", ".join(parts)


def closing_lines(folder: Path, summary: dict[str, Any], *, in_python: bool = False) -> list[str]:
    if in_python:
        data = "" if summary["eval"] else ", test_data"
        command = f"lora_rm.evaluate({str(folder)!r}{data})"
    else:
        data = "" if summary["eval"] else " --data TEST_FILE"
        command = f"lora-rm evaluate {shell_word(str(folder))}{data}"
    verdict = summary.get("verdict", [])
    return [
        first_line(verdict),
        *(f"{each['level']}: {each['text']}" for each in verdict[1:]),
        *_describe(summary),
        f"Adapter: {folder / ADAPTER}",
        f"Report: {folder / REPORT}",
        f"Next: {command}",
    ]


def _describe(summary: dict[str, Any]) -> list[str]:
    memory = format_bytes(summary["peak_memory_bytes"])
    lines = [f"The run took {summary['total_seconds']:,.0f} s and {memory} of memory."]
    if summary["ended_by"] == "max_time":
        lines.append(f"train.max_time shortened it to {summary['epochs']:.2f} epochs.")
    if summary["ended_by"] == "no_gain":
        lines.append(
            "It ended early, since the adapters did not pay. train.epochs=1 gives them a whole pass."
        )
    if summary["eval"]:
        title = (
            f"Held out, with the weights of step {summary['best_step']:,}" if summary["steps"] else "Held out"
        )
        lines += held_out_lines(
            "Cross-validated" if summary["data"].get("cross_validated") else title, summary["eval"]
        )
    return lines
