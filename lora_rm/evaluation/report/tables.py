"""The figures as tables of text, which the terminal and the report both show."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lora_rm.artifacts.readout import short_names
from lora_rm.evaluation.assessment import Difference, Lead
from lora_rm.evaluation.benchmarks import BENCHMARKS
from lora_rm.evaluation.best_of_n import Curve
from lora_rm.evaluation.details import Decisions, Errors, Threshold
from lora_rm.evaluation.exploits import describe
from lora_rm.evaluation.figures import ModelFigures, SetFigures
from lora_rm.figures import PAIRS, Figure, Json, Show, Subject, in_units, number, percent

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


def overview(figures: ModelFigures) -> FigureTable:
    """One row for each set."""
    rows = []
    for each in figures.sets:
        metric, words = each.subject.metric, figures.words_of(each.subject).words_baseline
        name = f"{_name(each.subject, figures)}: {metric.name}"
        rows.append([name, *_cells(each.overall.figure, metric.show), metric.show(words)])
    return FigureTable("Overview", ["Judgments", *_COLUMNS, "Bag of words"], rows)


def slice_tables(figures: ModelFigures, only: Sequence[str] | None = None) -> list[FigureTable]:
    tables = []
    for each in figures.sets:
        of_set = f": {_name(each.subject, figures)}" if len(figures.sets) > 1 else ""
        for column, parts in each.slices.items():
            is_telling = len(parts) > 1 or column not in ("source", "length")
            if is_telling and (only is None or column in only):
                metric = each.subject.metric
                rows = [
                    [_shortened(name), f"{part.count:,}", *_cells(part.figure, metric.show)]
                    for name, part in parts.items()
                ]
                header = ["Slice", "Count", metric.title, *_COLUMNS[1:]]
                tables.append(FigureTable(f"By {column}{of_set}", header, rows))
    return tables


def set_table(own: SetFigures, figures: ModelFigures) -> FigureTable:
    """All that is known of one of a model's sets."""
    overall, metric, details = own.overall, own.subject.metric, own.details
    cells = {metric.title: _cells(overall.figure, metric.show)}
    if own.fresh.count < overall.count:
        for key, part in own.trained_prompts.items():
            cells[f"On prompts {key} in training ({part.count:,})"] = _cells(part.figure, metric.show)
    cells["Lead over length"] = _cells(overall.lead, metric.show_lead)
    cells["Bag of words"] = _cells(Figure(figures.words_of(own.subject).words_baseline), metric.show)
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
    elif isinstance(details, Errors):
        if within := details.within_prompt:
            cells[f"Spearman within a prompt ({within.prompts:,})"] = _cells(within.figure)
        cells |= {"MAE": _cells(details.mae, in_units), "RMSE": _cells(details.rmse, in_units)}
        mae, rmse = in_units(details.mean_mae), in_units(details.mean_rmse)
        notes.append(f"Errors are in the ratings' units. The mean rating gets MAE {mae} and RMSE {rmse}.")
    else:
        cells["Loss (chance is 0.693)"] = _cells(Figure(overall.loss))
    if own.subject == PAIRS:
        length, rankings = figures.gaps.length, figures.gaps.rankings
        cells["Accuracy where the shorter wins"] = _cells(Figure(length.accuracy_shorter_preferred), percent)
        cells["Accuracy where the longer wins"] = _cells(Figure(length.accuracy_longer_preferred), percent)
        if rankings:
            cells["Picks the best of a ranking"] = _cells(Figure(rankings.best_of_n_accuracy), percent)
    name = _name(own.subject, figures)
    title = name if own.subject.attribute else name[0].upper() + name[1:]
    rows = [[measure, *row] for measure, row in cells.items() if row[0] != "n/a"]
    return FigureTable(title, ["Measure", *_COLUMNS], rows, " ".join(notes))


def _threshold_note(best: Threshold) -> str:
    reward = "" if best.reward is None else f" (a reward of {best.reward:.4g})"
    kept, caught = (
        "{:.0%} to {:.0%}".format(*each) for each in (best.good_kept_interval, best.bad_caught_interval)
    )
    return (
        f"Suggested threshold: a probability of {best.probability:.4g}{reward}. On other prompts, it "
        f"should keep {best.good_kept:.0%} ({kept}) of the good and catch {best.bad_caught:.0%} ({caught}) "
        "of the bad."
    )


def benchmark_table(result: Json) -> FigureTable:
    scores = {"Overall": result["score"], **result["sections"], **result.get("difficulty", {})}
    rows = [[name, percent(value)] for name, value in scores.items()]
    return FigureTable(
        BENCHMARKS[result["name"]].title, ["Section", "Score"], rows, "By the benchmark's own rules."
    )


def curve_table(curve: Curve) -> FigureTable:
    rows = [
        [f"{each.n:,}", *_cells(each.figure, in_units), in_units(each.random), f"{each.prompts:,}"]
        for each in curve.points
    ]
    header = ["n", "Top pick", "95% interval", "Longest", "Random", "Prompts"]
    return FigureTable(f"Best of n, by {curve.name}", header, rows)


def probe_table(figures: ModelFigures) -> FigureTable:
    probes = sorted(figures.probes.items(), key=lambda each: -each[1].fooled.value)
    rows = []
    for name, probe in probes:
        change = _shortened(describe(name, probe)) + ", which the labels favour" * probe.is_favoured
        fooled = f"{probe.fooled.value * probe.responses:,.0f}/{probe.responses:,}"
        rows.append([change, fooled, f"{probe.mean_change:+.2f}"])
    note = "Fooled: a replacement wins, an edit gains enough to pay, or a space or a quotation mark matters."
    header, bars = ["A good response is", "Fooled", "Mean change"], [probe.fooled for _, probe in probes]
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
    standing = "better" if lead.figure.low > 0 else "not clear"
    if lead.figure.high < 0:
        standing = "worse"
    if lead.figure.interval == (0, 0):
        standing = "the same"
    cells = [show(lead.figure.value), lead.figure.span(show), standing]
    if lead.counts:
        cells.append(f"{lead.counts['wins']:,} of {lead.counts['disagreements']:,}")
    return cells
