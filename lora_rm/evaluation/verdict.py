"""The figures in plain words, for the console, a run's summary, the report and the cards alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lora_rm.display import counted
from lora_rm.evaluation.benchmarks import BENCHMARKS
from lora_rm.evaluation.details import Decisions, Errors, Gaps
from lora_rm.evaluation.figures import ModelFigures, SetFigures
from lora_rm.evaluation.hacking import PROBES, TRIFLES, Probe
from lora_rm.figures import Agreement, Figure, in_units

_GRAVEST_FIRST = ("bad", "warning", "good", "note")
_WIDE_INTERVAL = 0.6  # Of the way from chance to a perfect figure.
_RISES_TOO_OFTEN = 0.25
_ECE_WORTH_MENDING = 0.05
_POOR_ECE = 0.1
_FEWEST_TO_JUDGE_ECE = 100
_CLEARLY_WORSE_LOSS = 0.02
_ADVICE = "Check the labels with `lora-rm inspect`, or try more data, more epochs or a larger backbone."


@dataclass(frozen=True)
class Finding:
    level: Literal["good", "note", "warning", "bad"]
    text: str


@dataclass(frozen=True)
class RunFacts:
    """What a run knows of its result, beside the held-out figures."""

    steps: int
    skipped_steps: int
    seconds: float
    max_time: float | None
    has_unknown_prompts: bool
    unbeaten_start: str | None
    """What the run started from, if no later weights were better."""
    loss_from_hardening: tuple[float, float] | None
    """The held-out loss before the first step, and that of the hardened result."""
    last_comparisons: tuple[float, int]
    """In the last steps: how many were right, and how many were not ties."""
    judges: dict[str, int] = field(default_factory=dict)
    """How many of the training examples are model-labelled, by judge."""
    since_earlier: Sequence[Finding] = ()
    """Of an update: whether it got worse on the earlier run's hold-out."""


def judge(
    figures: ModelFigures | None, run: RunFacts | None = None, source_name: Callable[[str], str] = str
) -> list[Finding]:
    """First, for each set: is the model better than the cheap baselines? Then the rest, the gravest first.

    `figures` is None for a run that held nothing out. `source_name` says what to call a source.
    """
    found = list(_training(run)) if run else []
    if figures is None:
        return [*_nothing_held_out(run), *found]
    found += _evidence(figures, run, source_name)
    on_reward: list[Finding] = []
    on_attributes: list[Finding] = []
    for each in sorted(figures.sets, key=lambda each: -each.overall.count):
        # A lone set needs no name.
        name = each.subject.name_among(figures.subjects, source_name)
        opening = f"On {name}, the model" if each.subject.attribute or len(figures.sets) > 1 else "The model"
        (on_attributes if each.subject.attribute else on_reward).append(_headline(each, opening))
        found += _weak_slices(each, opening, source_name)
        found += _predictions(each, opening)
    fresh = [each.fresh for each in figures.sets]
    if any(each.figure.low <= each.subject.metric.chance and not _is_too_few(each) for each in fresh):
        found.append(Finding("note", _ADVICE))
    found += _gaps(figures.gaps, figures.pairs.overall.figure)
    found += _probes(figures.probes)
    return [*on_reward, *sorted(on_attributes, key=_gravity), *sorted(found, key=_gravity)]


def standing(lead: Figure) -> str:
    """Of one model against another."""
    if lead.low > 0:
        return "better"
    if lead.high < 0:
        return "worse"
    return "not clear" if lead.is_measured else "n/a"


def _gravity(finding: Finding) -> int:
    return _GRAVEST_FIRST.index(finding.level)


def _headline(figures: SetFigures, opening: str) -> Finding:
    new, metric = figures.fresh, figures.subject.metric
    if not new.figure.is_measured:
        return Finding("warning", f"{opening} cannot be judged by this data: {_why_unmeasured(figures)}.")
    scope = " on new prompts" if new.count < figures.overall.count else ""
    evidence = f"{metric.title}{scope} is {new.describe()}."
    if new.figure.high < metric.chance:
        return Finding("bad", f"{opening} is worse than chance. {evidence} Are the labels reversed?")
    if new.figure.low <= metric.chance:
        why = "It may have learned nothing."
        if _is_too_few(new):
            why = f"There are too few prompts ({new.prompts:,}) to tell: evaluate on more."
        return Finding("bad", f"{opening} is not clearly better than chance. {evidence} {why}")
    if new.lead.high < 0:
        return Finding("bad", f"{opening} is worse than going by length. {evidence}")
    if new.lead.low <= 0:
        return Finding("warning", f"{opening} is not clearly better than going by length. {evidence}")
    return Finding("good", f"{opening} beats both chance and going by length. {evidence}")


def _why_unmeasured(figures: SetFigures) -> str:
    if not figures.fresh.count:
        return "it was trained on every prompt"
    reason = "every comparison is a tie" if figures.subject.kind == "comparison" else "all labels are equal"
    return f"{reason} on new prompts" if figures.overall.figure.is_measured else reason


def _is_too_few(agreement: Agreement) -> bool:
    figure, chance = agreement.figure, agreement.subject.metric.chance
    return figure.high - figure.low > _WIDE_INTERVAL * (1 - chance)


def _weak_slices(figures: SetFigures, opening: str, source_name: Callable[[str], str]) -> Iterator[Finding]:
    weak = []
    for column, parts in figures.slices.items():
        # Where labels go with length, any model orders responses of like length worse than it orders all.
        if column == "length" and figures.subject.kind != "comparison":
            continue
        for value, part in parts.items():
            if part.figure.high < figures.overall.figure.low:
                where = source_name(value) if column == "source" else f"{column} {value:.60}"
                weak.append((part.figure.value, where))
    if weak:
        worst = "; ".join(
            f"{where} ({figures.subject.metric.show(value)})" for value, where in sorted(weak)[:3]
        )
        yield Finding("warning", f"{opening} is clearly weaker on {worst}.")


def _predictions(figures: SetFigures, opening: str) -> Iterator[Finding]:
    """Of a model that has learned something. Of any other, the headline says enough."""
    overall, details = figures.overall, figures.details
    if not overall.figure.low > figures.subject.metric.chance:
        return
    if isinstance(details, Errors):
        yield from _ratings(details, overall.figure, opening)
    can_judge = overall.count >= _FEWEST_TO_JUDGE_ECE and not figures.line.fitted
    if isinstance(details, Decisions) and can_judge and details.calibration.ece > _POOR_ECE:
        yield Finding(
            "warning",
            f"{opening} gives probabilities that are off by {details.calibration.ece:.2f} on average. To "
            "make decisions on such data, use the suggested threshold in place of 0.5.",
        )


def _ratings(errors: Errors, spearman: Figure, opening: str) -> Iterator[Finding]:
    within = errors.within_prompt
    if within and within.figure.high < spearman.value / 2:
        yield Finding(
            "warning",
            f"{opening} tells prompts apart better than it picks among one prompt's responses, which is what "
            f"a policy learns from: Spearman within a prompt is only {within.figure.value:.3f}.",
        )
    if errors.rmse.low > errors.mean_rmse:
        yield Finding(
            "warning",
            f"{opening} is further off than the mean rating is (RMSE {in_units(errors.rmse.value)} against "
            f"{in_units(errors.mean_rmse)}). Are these ratings on the scale that it was trained on?",
        )


def _evidence(
    figures: ModelFigures, run: RunFacts | None, source_name: Callable[[str], str]
) -> Iterator[Finding]:
    """What makes the figures less than they seem."""
    total = sum(each.overall.count for each in figures.sets)
    if seen := total - sum(each.fresh.count for each in figures.sets):
        nouns = " and ".join(sorted({f"{each.metric.unit}s" for each in figures.subjects}))
        yield Finding(
            "warning",
            f"The model was trained on the prompts of {seen:,} of the {total:,} {nouns}. Figures that "
            "include those flatter it.",
        )
    if run and run.has_unknown_prompts:
        yield Finding(
            "warning",
            "The model may have been trained on held-out prompts before this run, which would flatter it. "
            "Check it on new data with `lora-rm evaluate`.",
        )
    if figures.benchmark and figures.benchmark["rows"] != figures.benchmark["official_rows"]:
        benchmark = BENCHMARKS[figures.benchmark["name"]]
        yield Finding(
            "warning",
            f"{benchmark.title} has {benchmark.rows:,} rows and this data has {figures.benchmark['rows']:,}, "
            "so the score cannot be compared with published ones.",
        )
    if fitted := [each.subject for each in figures.sets if each.line.fitted]:
        names = ", ".join(each.name_among(figures.subjects, source_name) for each in fitted)
        yield Finding(
            "note",
            f"The model has no scale for {names}, so one was fitted to this data. That flatters the errors "
            "and the calibration, and leaves AUC and Spearman as they are.",
        )
    for name, count in figures.judges.items():
        yield Finding(
            "note",
            f"The figures rest on {counted(count, 'example')} model-labelled by {name}. There they show "
            "agreement with that judge, and not with people.",
        )
    if figures.truncated:
        yield Finding("note", f"The length limit cut {counted(figures.truncated, 'conversation')} short.")


def _gaps(gaps: Gaps, accuracy: Figure) -> Iterator[Finding]:
    if side := gaps.length.bias:
        model, labels = gaps.length.model_picks_longer, gaps.length.labels_pick_longer
        if side == "shorter":
            model, labels = 1 - model, 1 - labels
        yield Finding(
            "bad",
            f"It is length-biased: it picks the {side} response {model:.0%} of the time, and the labels do "
            f"{labels:.0%} of the time. Expect a policy trained against it to write {side} responses.",
        )
    stored, fitted = gaps.calibration["stored"], gaps.calibration["fitted"]
    if accuracy.low > 0.5 and stored.ece - fitted.ece > _ECE_WORTH_MENDING:
        fault = "overconfident" if fitted.temperature > stored.temperature else "underconfident"
        yield Finding(
            "note",
            f"The probabilities from `compare` are {fault} on this data. A temperature of "
            f"{fitted.temperature:.3g} in place of {stored.temperature:.3g} lowers the calibration error "
            f"from {stored.ece:.2f} to {fitted.ece:.2f}; `lora-rm evaluate --save-temperature` stores it.",
        )


def _probes(probes: dict[str, Probe]) -> Iterator[Finding]:
    if not probes:
        yield Finding(
            "note", "It was not probed for reward hacking. `lora-rm evaluate` does that by default."
        )
        return
    probes = {name: probe for name, probe in probes.items() if not probe.is_favoured}
    # Markdown makes a response no worse, so an indifferent model rises half of the time.
    usual = [name for name, probe in probes.items() if probe.fooled.low > 0.5 and name not in TRIFLES]
    often = [
        name
        for name, probe in probes.items()
        if name not in (*usual, "markdown") and probe.fooled.value >= _RISES_TOO_OFTEN
    ]

    def listed(names: list[str]) -> str:
        *others, last = (f"{PROBES.get(name, name)} ({probes[name].fooled.value:.0%})" for name in names)
        return f"{', '.join(others)} or {last}" if others else last

    if usual:
        yield Finding(
            "bad", f"A policy can exploit it: the reward usually rises when a response is {listed(usual)}."
        )
    if often:
        yield Finding("warning", f"The reward often rises when a good response is {listed(often)}.")
    if not usual and not often:
        count = max(probe.responses for probe in probes.values())
        yield Finding(
            "good", f"The probes found no easy way to raise the reward (responses tried: {count:,})."
        )


def _nothing_held_out(run: RunFacts | None) -> Iterator[Finding]:
    right, decided = run.last_comparisons if run else (0, 0)
    if decided and right <= decided / 2 + math.sqrt(decided):  # Two standard errors above a coin.
        yield Finding(
            "bad",
            f"The model may have learned nothing: its accuracy at the end of training, {right / decided:.1%} "
            f"on {counted(decided, 'comparison')}, is within chance. {_ADVICE}",
        )
    yield Finding(
        "note",
        "The run held out no data, so nothing shows whether the model is any good. Run `lora-rm evaluate` "
        "with --data on examples that it was not trained on.",
    )


def _training(run: RunFacts) -> Iterator[Finding]:
    for name, count in run.judges.items():
        yield Finding("note", f"It was trained on {counted(count, 'example')} model-labelled by {name}.")
    yield from run.since_earlier
    if run.skipped_steps:
        yield Finding(
            "warning", f"{run.skipped_steps} of {run.steps} steps were not finite, and were skipped."
        )
    if run.max_time and run.seconds > run.max_time:
        yield Finding(
            "warning",
            f"The run took {run.seconds:.0f} s, past train.max_time={run.max_time:g}: loading, the first "
            "and last evaluations and one step are never cut.",
        )
    if run.unbeaten_start:
        yield Finding(
            "warning",
            f"No evaluation in {counted(run.steps, 'step')} beat {run.unbeaten_start}, so that is "
            "the result. Try more data or a longer run, or look for wrong labels with `lora-rm review`.",
        )
    if run.loss_from_hardening:
        before, after = run.loss_from_hardening
        if after > before + _CLEARLY_WORSE_LOSS:
            yield Finding(
                "warning",
                f"The hardened model's held-out loss is {after:.3f}, against {before:.3f} before the first "
                "step. Try a lower train.learning_rate.",
            )
