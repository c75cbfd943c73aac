"""The report's charts. Each has a bounded size, and holds users' text only in its caption."""

import base64
import io
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lora_rm.artifacts.manifest import find_manifest
from lora_rm.artifacts.readout import Readout
from lora_rm.artifacts.run_folder import ADAPTER
from lora_rm.artifacts.run_folder import METRICS as LOG
from lora_rm.data.examples import Floats, Mask
from lora_rm.evaluation.best_of_n import Curve
from lora_rm.evaluation.details import Decisions
from lora_rm.evaluation.figures import SetFigures
from lora_rm.evaluation.sets import JudgmentSet
from lora_rm.figures import METRICS, Json, Subject, read_agreements

_BLUE, _ORANGE, _GREY, _INK = "#2563a8", "#d9771c", "#9aa3ad", "#39424c"
_MOST_POINTS = 400
_MOST_STEPS = 200

_Points = list[tuple[int, float]]


@dataclass(frozen=True)
class Chart:
    caption: str
    uri: str


def _axes(x_label: str, y_label: str) -> Axes:
    # A bare Figure needs no display and leaves the caller's pyplot alone.
    axes = Figure(figsize=(4.8, 3.1), layout="constrained").add_subplot()
    axes.set_xlabel(x_label, color=_INK)
    axes.set_ylabel(y_label, color=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_GREY)
    axes.tick_params(color=_GREY, labelcolor=_INK)
    axes.grid(axis="y", color="#e8ebee")
    axes.set_axisbelow(True)
    return axes


def _finish(axes: Axes, caption: str) -> Chart:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, borderaxespad=0)
    figure, svg = axes.get_figure(root=True), io.BytesIO()
    assert figure is not None
    with matplotlib.rc_context({"svg.hashsalt": "lora_rm"}):  # The same input gives the same file.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Chart(caption, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def training_curves(run_folder: Path | None, readout: Readout) -> list[Chart]:
    """The loss, and each kind of main figure."""
    if run_folder is None:
        return []
    lines, manifest = _read_log(run_folder / LOG), find_manifest(run_folder / ADAPTER)
    kept = manifest.info.get("step") if manifest else None
    steps, evaluations = (
        [line for line in lines if line.get("split") == split] for split in ("train", "eval")
    )
    held_out: dict[Subject, _Points] = defaultdict(list)
    for line in evaluations:
        for each in read_agreements(line):
            if each.figure.is_measured:
                held_out[each.subject].append((line["step"], each.figure.value))
    curves = {"Loss": (_points(steps, "loss"), [_points(evaluations, "loss")])}
    for kind, metric in METRICS.items():
        # With labels, a step's accuracy is of the few comparisons that they imply.
        training = _points(steps, "accuracy") if kind == "comparison" and not readout.scales else []
        curves[metric.title] = training, [points for each, points in held_out.items() if each.kind == kind]
    remark = "" if kept is None else f" The weights of step {kept:,} were kept."
    return [_curve(name, *lines, kept, remark) for name, lines in curves.items() if lines[0] or any(lines[1])]


def _read_log(path: Path) -> list[Json]:
    lines = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with suppress(ValueError):  # A run that is still going, or was killed, ends in half a line.
            lines.append(json.loads(line))
    return lines


def _points(lines: list[Json], key: str) -> _Points:
    return [(line["step"], line[key]) for line in lines if line.get(key) is not None]


def _curve(name: str, training: _Points, held_out: list[_Points], kept: int | None, remark: str) -> Chart:
    axes = _axes("Step", name)
    if training:
        axes.plot(
            *_thinned(training), color=_GREY, label="training", marker="o" if len(training) == 1 else ""
        )
    for position, points in enumerate(filter(None, held_out)):
        label = "" if position else "held out"
        axes.plot(*_thinned(points), color=_BLUE, label=label, marker="o", markersize=4)
    if kept is not None:
        axes.axvline(kept, color=_ORANGE, linestyle="--", label="kept")
    if len(held_out) > 1:
        remark += " Each blue line is an attribute or a source."
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    if name == METRICS["comparison"].title:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _finish(axes, f"{name} during training.{remark}")


def _thinned(points: _Points) -> Floats:
    """(2, points): the steps and the values, with neighbours averaged if there are many."""
    parts = np.array_split(np.array(points, dtype=float), min(len(points), _MOST_STEPS))
    return np.array([part.mean(axis=0) for part in parts]).T


def best_of_n(curve: Curve) -> Chart:
    axes, counts = _axes("Responses to pick from", "Mean of the picks"), [each.n for each in curve.points]
    figures = [each.figure for each in curve.points]
    axes.fill_between(counts, *np.array([each.interval for each in figures]).T, color=_BLUE, alpha=0.15, lw=0)
    axes.plot(counts, [each.value for each in figures], color=_BLUE, label="top reward", marker="o")
    axes.plot(counts, [each.baseline for each in figures], color=_ORANGE, label="longest")
    axes.plot(counts, [each.random for each in curve.points], color=_GREY, label="random", linestyle="--")
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, list(map(str, counts)))
    return _finish(axes, f"By {curve.name}. The more responses, the harder the reward is optimised.")


def set_chart(judged: JudgmentSet[Any], figures: SetFigures) -> Chart:
    if judged.subject.kind == "rating":
        return _predicted_against_rated(judged)
    if not isinstance(figures.details, Decisions):
        margins = np.subtract(*judged.outputs[judged.examples.winners_and_losers()])
        axes = _histogram("Preferred minus rejected", margins, margins > 0, ("agrees", "does not"))
        return _finish(axes, "Margins. Left of zero, the model disagrees with the label.")
    axes = _histogram(
        "Output" if judged.subject.attribute else "Reward", judged.raw, judged.good, ("good", "bad")
    )
    threshold = figures.details.threshold
    if threshold and threshold.reward is not None:
        axes.axvline(threshold.reward, color=_INK, linewidth=0.8, label="threshold")
    return _finish(axes, "Good and bad responses. The less they overlap, the higher the AUC.")


def _histogram(label: str, values: Floats, is_first: Mask, names: tuple[str, str]) -> Axes:
    axes = _axes(label, "Count")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    for side, name, colour in zip((is_first, ~is_first), names, (_BLUE, _ORANGE), strict=True):
        if side.any():
            axes.hist(
                values[side], _edges(values), histtype="stepfilled", color=colour, alpha=0.6, label=name
            )
    return axes


def _predicted_against_rated(labels: JudgmentSet[Any]) -> Chart:
    axes, ratings = _axes("Rating", "Predicted"), labels.examples.sign * labels.examples.value
    shown = np.random.default_rng(0).permutation(len(ratings))[:_MOST_POINTS]
    predicted = labels.examples.sign * labels.predicted
    axes.scatter(ratings[shown], predicted[shown], s=14, color=_BLUE, alpha=0.35, linewidths=0)
    ends = [ratings.min(), ratings.max()]
    axes.plot(ends, ends, color=_GREY, linestyle="--", linewidth=1)
    sample = f" The dots are a sample of {len(shown)}." if len(shown) < len(ratings) else ""
    return _finish(axes, f"On the dashed line, the prediction is the rating.{sample}")


def _edges(values: Floats) -> list[float]:
    """Bins with an edge at zero, so that no bar mixes right answers with wrong ones."""
    count = int(np.clip(2 * np.sqrt(len(values)), 10, 40))
    width = max(np.ptp(values), 1e-4 * np.abs(values).max()) / count or 0.1
    return list(np.arange(np.floor(values.min() / width) - 1, np.floor(values.max() / width) + 3) * width)
