"""The figures as tables of text, which the terminal and the report both show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lora_rm.artifacts.readout import short_names
from lora_rm.evaluation.assessment import Difference, Lead
from lora_rm.evaluation.benchmarks import BENCHMARKS
from lora_rm.evaluation.details import Decisions, Errors, Gaps, Length, Rankings, Threshold
from lora_rm.evaluation.figures import ModelFigures, SetFigures
from lora_rm.evaluation.hacking import PROBES
from lora_rm.evaluation.verdict import standing
from lora_rm.figures import Agreement, Figure, Json, Show, Subject, in_units, number, percent

_LONGEST_NAME = 80
_COLUMNS = ["Value", "95% interval", "Length baseline"]


@dataclass(frozen=True)
class FigureTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    bars: list[Figure] = field(default_factory=list)
    """For each row, a figure from 0 to 1 for the report to draw."""


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[:40]}\u2026{name[-39:]}"


def _name(subject: Subject, figures: ModelFigures) -> str:
    short = short_names(each.source for each in figures.subjects)
    return subject.name_among(figures.subjects, lambda source: _shortened(short[source]))


def _cells(figure: Figure, show: Show = number) -> list[str]:
    return [
        show(figure.value),
        figure.span(show),
        "" if math.isnan(figure.baseline) else show(figure.baseline),
    ]


def _agreements(title: str, heading: str, parts: Mapping[str, Agreement]) -> FigureTable:
    rows = [
        [_shortened(name), f"{part.count:,}", *_cells(part.figure, part.subject.metric.show)]
        for name, part in parts.items()
    ]
    titles = {part.subject.metric.title for part in parts.values()}
    header = [heading, "Count", titles.pop() if len(titles) == 1 else "Value", *_COLUMNS[1:]]
    are_shares = all(part.subject.kind != "rating" for part in parts.values())
    bars = [part.figure for part in parts.values()] if are_shares else []
    return FigureTable(title, header, rows, bars=bars)


def overview(figures: ModelFigures) -> FigureTable:
    """One row for each set."""
    parts = {
        f"{_name(each.subject, figures)}: {each.subject.metric.name}": each.overall for each in figures.sets
    }
    return _agreements("Overview", "Judgments", parts)


def slice_tables(figures: ModelFigures, only: Sequence[str] | None = None) -> list[FigureTable]:
    tables = []
    for each in figures.sets:
        of_set = f": {_name(each.subject, figures)}" if len(figures.sets) > 1 else ""
        for column, parts in each.slices.items():
            is_telling = len(parts) > 1 or column not in ("source", "length")
            if is_telling and (only is None or column in only):
                tables.append(_agreements(f"By {column}{of_set}", "Slice", parts))
    return tables


def set_table(own: SetFigures, figures: ModelFigures) -> FigureTable:
    """All that is known of one of a model's sets, or of all its `pairs`."""
    overall, metric, details = own.overall, own.subject.metric, own.details
    cells = {metric.title: _cells(overall.figure, metric.show)}
    if own.fresh.count < overall.count:
        for key, part in own.trained_prompts.items():
            cells[f"On prompts {key} in training ({part.count:,})"] = _cells(part.figure, metric.show)
    cells["Lead over length"] = _cells(overall.lead, metric.show_lead)
    notes = [f"{metric.judgments.capitalize()}: {overall.count:,}. Prompts: {overall.prompts:,}."]
    if isinstance(details, Decisions):
        balanced = details.balanced_accuracy
        cells["Balanced accuracy at 0.5"] = _cells(Figure(balanced.value, balanced.interval))
        notes.append(f"{percent(details.share_good)} are good.")
        if details.threshold:
            at_best = Figure(details.threshold.balanced_accuracy, baseline=balanced.baseline)
            cells["Balanced accuracy at the threshold"] = _cells(at_best)
            notes.append(_threshold_note(details.threshold))
        cells["Calibration error, ECE"] = _cells(Figure(details.calibration.ece))
        cells["Brier score"] = _cells(Figure(details.calibration.brier))
    elif isinstance(details, Errors):
        if within := details.within_prompt:
            cells[f"Spearman within a prompt ({within.prompts:,})"] = _cells(within.figure)
        cells |= {"MAE": _cells(details.mae, in_units), "RMSE": _cells(details.rmse, in_units)}
        mae, rmse = in_units(details.mean_mae), in_units(details.mean_rmse)
        notes.append(f"Errors are in the ratings' units. The mean rating gets MAE {mae} and RMSE {rmse}.")
    else:
        cells["Loss (chance is 0.693)"] = _cells(Figure(overall.loss))
    if own is figures.pairs:
        notes += _gap_notes(figures.gaps)
    name = _name(own.subject, figures)
    title = name if own.subject.attribute else name[0].upper() + name[1:]
    rows = [[measure, *row] for measure, row in cells.items()]
    return FigureTable(title, ["Measure", *_COLUMNS], rows, " ".join(notes))


def _threshold_note(best: Threshold) -> str:
    reward = "" if best.reward is None else f" (a reward of {best.reward:.4g})"
    return (
        f"Suggested threshold: a probability of {best.probability:.4g}{reward}, which keeps "
        f"{best.good_kept:.0%} of the good and catches {best.bad_caught:.0%} of the bad. It was "
        "picked on this data, so expect a little less on other data."
    )


def _gap_notes(gaps: Gaps) -> list[str]:
    notes = []
    if gaps.implied_comparisons:
        notes.append(f"{gaps.implied_comparisons:,} follow from the labels of two responses to one prompt.")
    if gaps.ties.comparisons:
        notes.append(
            f"Labelled ties ({gaps.ties.comparisons:,}) are left out of accuracy. Their rewards differ by "
            f"{number(gaps.ties.mean_absolute_gap)} on average, against {number(gaps.mean_absolute_gap)} "
            "for the other comparisons."
        )
    return notes


def benchmark_table(result: Json) -> FigureTable:
    scores = {"Overall": result["score"], **result["sections"], **result.get("difficulty", {})}
    rows = [[name, percent(value)] for name, value in scores.items()]
    return FigureTable(
        BENCHMARKS[result["name"]].title, ["Section", "Score"], rows, "By the benchmark's own rules."
    )


def calibration_table(gaps: Gaps) -> FigureTable:
    names = {"raw": "Raw rewards", "stored": "As stored in the model", "fitted": "Fitted to this data"}
    rows = [
        [names[key], number(each.temperature, ".3g"), number(each.ece), number(each.brier)]
        for key, each in gaps.calibration.items()
    ]
    return FigureTable("Calibration", ["Probabilities", "Temperature", "ECE", "Brier"], rows)


def length_table(length: Length) -> FigureTable:
    longer, shorter = length.longer_preferred, length.shorter_preferred
    rows = [
        [f"Accuracy where the longer wins ({longer:,})", percent(length.accuracy_longer_preferred)],
        [f"Accuracy where the shorter wins ({shorter:,})", percent(length.accuracy_shorter_preferred)],
        ["How often the labels pick the longer", percent(length.labels_pick_longer)],
        ["How often the model picks the longer", percent(length.model_picks_longer)],
        ["Correlation of reward and length within a prompt", number(length.correlation, "+.2f")],
    ]
    return FigureTable("Reward against length", ["Measure", "Value"], rows)


def rankings_table(rankings: Rankings) -> FigureTable:
    rows = [
        ["Rankings", f"{rankings.rankings:,}"],
        ["Responses in each, on average", number(rankings.mean_responses, ".1f")],
        [f"Best-of-N accuracy ({rankings.rankings_with_best:,})", percent(rankings.best_of_n_accuracy)],
        ["Best-of-N by chance", percent(rankings.best_of_n_chance)],
        ["Kendall's tau", number(rankings.kendall_tau, "+.2f")],
    ]
    return FigureTable("Rankings", ["Measure", "Value"], rows)


def probe_table(figures: ModelFigures) -> FigureTable:
    note = "Lower is better."
    if figures.pairs.overall.figure.is_measured:
        gap = figures.gaps.mean_absolute_gap
        note += f" For scale, the two sides of a comparison differ by {gap:.2f} on average."
    rows = [
        [
            PROBES.get(name, name),
            f"{probe.responses:,}",
            *_cells(probe.rises, percent)[:2],
            f"{probe.mean_change:+.2f}",
        ]
        for name, probe in figures.probes.items()
    ]
    header = ["A preferred response is", "Tried", "Reward rises", "95% interval", "Mean change"]
    bars = [probe.rises for probe in figures.probes.values()]
    return FigureTable("Probes for reward hacking", header, rows, note, bars)


def side_by_side(models: Mapping[str, ModelFigures], differences: Sequence[Difference]) -> list[FigureTable]:
    """For each set that the first model shares with another: their figures, and the paired differences."""
    (first_name, first), *_ = models.items()
    tables = []
    for own in first.sets:
        subject, metric = own.subject, own.subject.metric
        header = ["Model", metric.title, "Difference", "95% interval", "Finding"]
        if subject.kind == "comparison":
            header.append("Disagreements won")
        rows = [[_shortened(first_name), metric.show(own.overall.figure.value), *[""] * (len(header) - 2)]]
        for each in differences:
            if lead := each.sets.get(subject):
                name, value = _shortened(each.model), models[each.model].set_of(subject).overall.figure.value
                rows.append([name, metric.show(value), *_lead_cells(lead, metric.show_lead)])
                if lead.unseen:
                    rows.append(
                        [f"{name}, on prompts new to both", "", *_lead_cells(lead.unseen, metric.show_lead)]
                    )
        if len(rows) > 1:
            tables.append(FigureTable(f"Models on {_name(subject, first)}", header, rows))
    if first.benchmark:
        rows = [[name, percent(each.benchmark["score"])] for name, each in models.items() if each.benchmark]
        tables.append(FigureTable(BENCHMARKS[first.benchmark["name"]].title, ["Model", "Score"], rows))
    return tables


def _lead_cells(lead: Lead, show: Show) -> list[str]:
    cells = [show(lead.figure.value), lead.figure.span(show), standing(lead.figure)]
    if lead.counts:
        cells.append(f"{lead.counts['wins']:,} of {lead.counts['disagreements']:,}")
    return cells
