"""Is the judge any good? Its agreement with people, and how far order and length sway it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from lora_rm.config.data import Source
from lora_rm.data.formats.marks import Mark
from lora_rm.data.judged import Statement
from lora_rm.data.scales import kind_of
from lora_rm.display import counted
from lora_rm.figures import Json, percent
from lora_rm.labelling.rows import JudgedRow
from lora_rm.metrics import mean_interval
from lora_rm.records import Message, digest, prompt_key, transcript

Samples = list[tuple[float, int]]
"""Each value with the key of its prompt."""


def measure(rows: Sequence[JudgedRow], source: Source) -> Json:
    """Each figure is a share with its interval and count, or None if there is nothing to measure."""
    agreed: dict[str, Samples] = defaultdict(list)
    flipped: Samples = []
    longer: Samples = []
    lone: list[tuple[int, float]] = []
    middles = _middles(rows, source)
    for row in rows:
        for name, said, is_flipped in row.verdicts:
            prompt, side = prompt_key(row.conversations[said.first].prompt), np.sign(said.chance - 0.5)
            theirs = np.sign(sum(_people_s_leads(row, name, said, middles)))
            if theirs:
                agreed[name].append((0.5 + side * theirs / 2, prompt))
            length = len(transcript(row.conversations[said.first].response))
            if said.second is not None:
                flipped.append((is_flipped, prompt))
                lead = length - len(transcript(row.conversations[said.second].response))
                if lead and side and not name:
                    longer.append((lead * side > 0, prompt))
            elif not name:
                lone.append((length, side))
    return {
        "agreement": _share(agreed.pop("", [])),
        "agreement_by_criterion": {name: _share(own) for name, own in agreed.items()},
        "order_changed_verdict": _share(flipped),
        "longer_won": _share(longer),
        "good_is_longer": _good_is_longer(lone),
    }


def _share(samples: Samples) -> Json | None:
    if not samples:
        return None
    values, prompts = zip(*samples, strict=True)
    return {"value": fmean(values), "interval": list(mean_interval(values, prompts)), "count": len(values)}


def _good_is_longer(lone: list[tuple[int, float]]) -> float | None:
    """Of every good and every bad response, how often the good one is longer."""
    good, bad = ([length for length, own in lone if own == side] for side in (1, -1))
    if not (good and bad):
        return None
    shorter = [np.searchsorted(sorted(bad), good, side) for side in ("left", "right")]
    return float(np.mean(shorter) / len(bad))


def _middles(rows: Sequence[JudgedRow], source: Source) -> dict[str, float]:
    """By attribute that people rated: the middle of their scale, above which a response is good."""
    marks: dict[str, list[Mark]] = defaultdict(list)
    for item in (item for row in rows for item in row.by_people):
        for name, own in item.marks.items():
            marks[name] += own
    rated = {
        name: [mark.value for mark in own] for name, own in marks.items() if kind_of(own, source) == "rating"
    }
    # A scale begins at 1 or below, though nobody may have given that.
    return {name: fmean(source.scale or (min(1, *own), max(own))) for name, own in rated.items()}


def _people_s_leads(row: JudgedRow, name: str, said: Statement, middles: dict[str, float]) -> Iterator[float]:
    """For each of people's labels on the same responses: above 0 if it favours the first."""

    def known(response: list[Message]) -> int:
        return digest(transcript(response).strip())

    places = [said.first] if said.second is None else [said.first, said.second]
    judged = [known(row.conversations[place].response) for place in places]
    for item in row.by_people:
        responses = list(map(known, item.responses))
        for mark in item.marks.get(name, ()) if responses == judged else ():
            lead = mark.value - middles[name] if name in middles else (mark.value > 0) - 0.5
            yield -lead if mark.lower_is_better else lead
        for each in item.comparisons:
            sides = [responses[each.chosen], responses[each.rejected]]
            if each.attribute == name and sides in (judged, judged[::-1]):
                yield each.probability - 0.5 if sides == judged else 0.5 - each.probability


def describe(summary: Json, judge: str) -> Iterator[str]:
    def shown(share: Json, noun: str) -> str:
        low, high = map(percent, share["interval"])
        return f"{percent(share['value'])} (95% interval {low} to {high}) of {counted(share['count'], noun)}"

    rows = f"{summary['labelled']:,} of {counted(summary['rows'], 'row')}"
    yield f"Wrote {summary['output']}: {rows} model-labelled by {judge}."
    for problem, count in summary["unlabelled"].items():
        yield f"Unlabelled, {problem}: {count:,}."
    if summary["tokens"]:
        yield f"The endpoint counted {counted(summary['tokens'], 'token')}, with its replies."
    if kept := summary["labelled_by_people"]:
        yield f"People's labels on {counted(kept, 'row')} are kept, and train in place of the judge's."
    for name, share in {"": summary["agreement"], **summary["agreement_by_criterion"]}.items():
        if share:
            yield f"{f'On {name}, it' if name else 'It'} agrees with people on {shown(share, 'label')}."
    if not (summary["agreement"] or summary["agreement_by_criterion"]):
        yield "It was not checked against people. Label 50 rows in a column of your own, and run this again."
    if share := summary["order_changed_verdict"]:
        yield f"The order changed its verdict in {shown(share, 'comparison')}. Those are ties."
    if share := summary["longer_won"]:
        yield f"The longer response won {shown(share, 'decided comparison')}."
    if (share := summary["good_is_longer"]) is not None:
        yield f"Of a good and a bad response, the longer one is the good one {percent(share)} of the time."
