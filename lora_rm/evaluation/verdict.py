"""The figures in plain words, for the console, a run's summary, the report and the cards alike."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lora_rm.display import counted
from lora_rm.evaluation.benchmarks import BENCHMARKS
from lora_rm.evaluation.details import Decisions, Errors, Gaps
from lora_rm.evaluation.exploits import listed, of_probes, optimising
from lora_rm.evaluation.figures import ModelFigures, SetFigures
from lora_rm.evaluation.hacking import Probe
from lora_rm.evaluation.words import Words
from lora_rm.figures import Figure, Finding, Level, in_units, read_agreements

_GRAVEST_FIRST = ("bad", "warning", "good", "note")
_WIDE_INTERVAL = 0.6  # Of the way from chance to a perfect figure.
_ECE_WORTH_MENDING = 0.05
_POOR_ECE = 0.1
_FEWEST_TO_JUDGE_ECE = 100
_ADVICE = "Check the labels with `lora-rm inspect`, or try more data, more epochs or a larger backbone."
_TOO_FEW = "was tested on too few prompts to tell it from chance"
_CANNOT_JUDGE = "cannot be judged by this data"
_ONLY_EARLIER = (
    "cannot be judged on the new data, but the earlier model passed, and this one is not clearly worse on "
    "the earlier data"
)
KEEPS_EARLIER_PASS = "passes_earlier_hold_out"
"""In a manifest's `info`, so that `evaluate` and the next update judge the run as it did itself."""
_NOTHING_TO_LEARN = Finding(
    "bad",
    "It had nothing to learn from: its training data has only ties or equal labels. Check how they are "
    "read with `lora-rm inspect`.",
)
CROSS_VALIDATED = Finding(
    "note",
    "Every label was trained on, so the figures are cross-validated. The probes edit responses that were "
    "trained on, and may find more on new ones.",
)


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
    is_cross_validated: bool
    last_comparisons: tuple[float, int]
    """In the last steps: how many were right, and how many were not ties."""
    judges: dict[str, int] = field(default_factory=dict)
    """How many of the training examples are model-labelled, by judge."""
    since_earlier: Sequence[Finding] = ()
    """Of an update: whether it got worse on the earlier run's data."""
    had_nothing_to_learn: bool = False
    """The head is new, and no training label says that one response is better than another."""
    probes: dict[str, Probe] = field(default_factory=dict)
    """Of a run that held nothing out: on responses that it trained on."""


class _Claim(NamedTuple):
    """Of one set. Sets with the same claim share a finding, in which each has only its `brief` evidence."""

    level: Level
    says: str
    brief: str
    evidence: str
    advice: str = ""


def judge(
    figures: ModelFigures | None,
    run: RunFacts | None = None,
    source_name: Callable[[str], str] = str,
    *,
    public: bool = False,
    hardened: bool = True,
    keeps_earlier_pass: bool = False,
) -> list[Finding]:
    """The findings, the gravest first: that one decides whether to use the model.

    `figures` is None for a run that held nothing out. `source_name` says what to call a source. A `public`
    verdict quotes nothing from the data. An update `keeps_earlier_pass` if the model that it began with
    had passed, and it is not clearly worse on that one's data. Too few new prompts then only ask for care.
    """
    if run and run.had_nothing_to_learn:
        return [_NOTHING_TO_LEARN]
    found = list(_training(run)) if run else []
    if figures is None:
        found = [*_nothing_held_out(run), *of_probes(run.probes if run else {}, public, hardened), *found]
        # Praise or a warning would say to use a model that nothing has measured.
        found = [each if each.level == "bad" else replace(each, level="note") for each in found]
    else:
        found = [
            *_of_sets(figures, source_name, public, keeps_earlier_pass),
            *optimising(figures, public, hardened),
            *_gaps(figures.gaps, figures.pairs.overall.figure),
            *_evidence(figures, run, source_name),
            *found,
        ]
    return sorted([*found, *(run.since_earlier if run else ())], key=_gravity)


def has_passed(info: Mapping[str, Any]) -> bool:
    """Of a manifest's `info`. The figures count too, since not every adapter has a verdict on them."""
    if any(each["level"] == "bad" for each in info.get("verdict", ())):
        return False
    measured = [each for each in read_agreements(info.get("metrics") or {}) if each.figure.is_measured]
    beats_chance = [each.figure.low > each.subject.metric.chance for each in measured]
    return KEEPS_EARLIER_PASS in info or (any(beats_chance) and all(beats_chance))


def _gravity(finding: Finding) -> int:
    return _GRAVEST_FIRST.index(finding.level)


def _of_sets(
    figures: ModelFigures, source_name: Callable[[str], str], public: bool, keeps_earlier_pass: bool
) -> Iterator[Finding]:
    alike = defaultdict(list)
    is_any_measured = any(each.fresh.figure.is_measured for each in figures.sets)
    for each in sorted(figures.sets, key=lambda each: (bool(each.subject.attribute), -each.overall.count)):
        name, words = each.subject.name_among(figures.subjects, source_name), figures.words_of(each.subject)
        headline = (
            _headline(each, words) if each.fresh.figure.is_measured else _unmeasured(each, is_any_measured)
        )
        if keeps_earlier_pass and headline.says in (_TOO_FEW, _CANNOT_JUDGE):
            headline = headline._replace(level="warning", says=_ONLY_EARLIER)
        claims = [headline, *_weak_slices(each, source_name), *_predictions(each)]
        if words.telling_tokens:
            tokens = "a few tokens" if public else ", ".join(map(repr, words.telling_tokens))
            evidence = f"A bag of words is nearly perfect, mainly by {tokens}."
            advice = "If those are marks or habits that real responses lack, take them out of the data."
            claims.append(_Claim("warning", "may have learned only a giveaway", tokens, evidence, advice))
        for claim in claims:
            alike[claim.level, claim.says].append((name, claim))
    for (name, claim), *others in alike.values():
        if others:
            names = listed([f"{each} ({own.brief})" for each, own in [(name, claim), *others]], "and")
            text = f"On {names}, the model {claim.says}."
        elif len(figures.sets) > 1 or figures.subjects[0].attribute:
            text = f"On {name}, the model {claim.says}. {claim.evidence}"
        else:
            text = f"The model {claim.says}. {claim.evidence}"
        yield Finding(claim.level, f"{text} {claim.advice}".strip())


def _headline(figures: SetFigures, words: Words) -> _Claim:
    new, metric = figures.fresh, figures.subject.metric
    scope = " on new prompts" if new.count < figures.overall.count else ""
    bag = (
        ""
        if math.isnan(words.words_baseline)
        else f", and a bag of words {metric.show(words.words_baseline)}"
    )
    facts = (
        f"{metric.name} {metric.show(new.figure.value)}",
        f"{metric.title}{scope} is {new.describe()}{bag}.",
    )
    is_too_few = new.figure.high - new.figure.low > _WIDE_INTERVAL * (1 - metric.chance)
    more = f"There are too few prompts ({new.prompts:,}): evaluate on more."
    if new.figure.high < metric.chance:
        return _Claim("bad", "is worse than chance", *facts, "Are the labels reversed?")
    if new.figure.low <= metric.chance and is_too_few:
        return _Claim("bad", _TOO_FEW, *facts, more)
    if new.figure.low <= metric.chance:
        advice = f"It may have learned nothing. {_ADVICE}"
        return _Claim("bad", "is not clearly better than chance", *facts, advice)
    if new.lead.high < 0:
        return _Claim("bad", "is worse than going by length", *facts)
    if new.lead.low <= 0:
        return _Claim("warning", "is not clearly better than going by length", *facts, more * is_too_few)
    return _Claim("good", "beats both chance and going by length", *facts)


def _unmeasured(figures: SetFigures, has_other_evidence: bool) -> _Claim:
    """No evidence at all is no better than too few prompts, and must not pass `evaluate --check`."""
    why = "every comparison is a tie" if figures.subject.kind == "comparison" else "all labels are equal"
    if not figures.fresh.count:
        why = "it was trained on every prompt"
    elif figures.overall.figure.is_measured:
        why += " on new prompts"
    level: Level = "warning" if has_other_evidence else "bad"
    advice = "Evaluate it on new prompts, with labels that differ."
    return _Claim(level, _CANNOT_JUDGE, why, f"{why.capitalize()}.", advice)


def _weak_slices(figures: SetFigures, source_name: Callable[[str], str]) -> Iterator[_Claim]:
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
        worst = [f"{where}: {figures.subject.metric.show(value)}" for value, where in sorted(weak)[:3]]
        yield _Claim("warning", "is clearly weaker on some slices", worst[0], f"See {'; '.join(worst)}.")


def _predictions(figures: SetFigures) -> Iterator[_Claim]:
    """Of a model that has learned something. Of any other, the headline says enough."""
    overall, details = figures.overall, figures.details
    if not overall.figure.low > figures.subject.metric.chance:
        return
    can_judge = overall.count >= _FEWEST_TO_JUDGE_ECE and not figures.line.fitted
    if isinstance(details, Decisions) and can_judge and details.calibration.ece > _POOR_ECE:
        error = f"{details.calibration.ece:.2f}"
        advice = "To make decisions on such data, use the suggested threshold in place of 0.5."
        yield _Claim(
            "warning", "gives poor probabilities", error, f"They are off by {error} on average.", advice
        )
    if not isinstance(details, Errors):
        return
    within = details.within_prompt
    if within and within.figure.high < overall.figure.value / 2:
        says = "tells prompts apart better than one prompt's responses, which are what a policy learns from"
        value = f"{within.figure.value:.3f}"
        yield _Claim("warning", says, value, f"Spearman within a prompt is only {value}.")
    if details.rmse.low > details.mean_rmse:
        errors = f"RMSE {in_units(details.rmse.value)} against {in_units(details.mean_rmse)}"
        advice = "Are these ratings on the scale that it was trained on?"
        yield _Claim("warning", "is further off than the mean rating is", errors, f"It has {errors}.", advice)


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
            f"The probabilities from scorer.compare are {fault} on this data. A temperature of "
            f"{fitted.temperature:.3g} in place of {stored.temperature:.3g} lowers the calibration error "
            f"from {stored.ece:.2f} to {fitted.ece:.2f}; `lora-rm evaluate --save-temperature` stores it.",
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


def trained_by(judges: dict[str, int]) -> Iterator[Finding]:
    for name, count in judges.items():
        yield Finding("note", f"It was trained on {counted(count, 'example')} model-labelled by {name}.")


def _training(run: RunFacts) -> Iterator[Finding]:
    yield from trained_by(run.judges)
    if run.skipped_steps:
        yield Finding(
            "warning", f"{run.skipped_steps} of {run.steps} steps were not finite, and were skipped."
        )
    if run.max_time and run.seconds > run.max_time:
        yield Finding(
            "note",
            f"The run took {run.seconds:.0f} s, past train.max_time={run.max_time:g}: loading, the first "
            "and last evaluations, one step and hardening are never cut.",
        )
    if run.unbeaten_start:
        yield Finding(
            "note",
            f"In {counted(run.steps, 'step')} the adapters did not beat {run.unbeaten_start}, so that is "
            "the result. More labels may help, and `lora-rm review` finds wrong ones.",
        )
    if run.is_cross_validated:
        yield CROSS_VALIDATED
