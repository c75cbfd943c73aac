"""The rows of a run's hold-out file, written and read back."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lora_rm.data.export import strength_fields, template_fields
from lora_rm.data.formats.items import Item, weighted_by
from lora_rm.data.formats.values import Fields
from lora_rm.records import Comparison, Label, Record, as_messages
from lora_rm.text.values import Malformed

GROUP, SCORES = "hold_out_group", "hold_out_values"


def group_field(record: Record) -> dict[str, str]:
    """As text, since many readers of JSON round long numbers."""
    return {} if record.group is None else {GROUP: f"{record.group:016x}"}


def scores_field(record: Record, place: dict[int, int]) -> dict[str, Any]:
    """A scored list's scores, for the best-of-N curve. `place` says where a row has each of its responses."""
    entries = [_label_entry(each, place) for each in record.scores if each.response in place]
    return {SCORES: entries} if entries else {}


def read_scores(fields: Fields, responses: int) -> list[Label]:
    with suppress(TypeError):
        scores = [Label(**entry) for entry in fields.get(SCORES) or ()]
        if all(each.response in range(responses) and math.isfinite(each.value) for each in scores):
            return scores
    raise Malformed(SCORES, "is not as a run wrote it. Restore the file")


def export_ranking(record: Record) -> dict[str, Any]:
    """One row with each text once. An entry of `comparisons` sets one response against a range of others.

    With the best response first, those that it beats are neighbours, so n responses need about n entries.
    """
    wins = Counter(each.chosen for each in record.comparisons if not each.is_tie)
    order = sorted(range(len(record.responses)), key=lambda index: -wins[index])
    place = {index: number for number, index in enumerate(order)}
    ranges: list[dict[str, Any]] = []
    for each in sorted(record.comparisons, key=lambda c: (c.attribute, place[c.chosen], place[c.rejected])):
        rejected = place[each.rejected]
        entry = {"chosen": place[each.chosen], "from": rejected, "to": rejected, **strength_fields(each)}
        if ranges and ranges[-1] == entry | {"from": ranges[-1]["from"], "to": rejected - 1}:
            ranges[-1]["to"] = rejected
        else:
            ranges.append(entry)
    responses = [record.responses[index] for index in order]
    return {
        "prompt": record.prompt,
        "responses": responses,
        "comparisons": ranges,
        **({"labels": [_label_entry(each, place) for each in record.labels]} if record.labels else {}),
        **scores_field(record, place),
        **template_fields(record),
    }


def _label_entry(label: Label, place: dict[int, int]) -> dict[str, Any]:
    entry = {"response": place[label.response], "kind": label.kind, "value": label.value, "row": label.row}
    optional = {"attribute": label.attribute, "columns": dict(label.columns), "is_negated": label.is_negated}
    weight = {} if label.weight == 1 else {"weight": label.weight}
    return entry | weight | {name: value for name, value in optional.items() if value}


def export_record(record: Record) -> dict[str, Any]:
    """A ranking's row with `labels`, if only an empty list, and with where the record came from."""
    # The weights of implied comparisons follow from the labels', and would break up ranges.
    if record.labels:
        record = replace(record, comparisons=[replace(each, weight=1.0) for each in record.comparisons])
    row = export_ranking(record)
    row.setdefault("labels", [])
    optional = {"columns": dict(record.columns), "stands_alone": record.stands_alone}
    origin = {"source": record.source, "row": record.row}
    return row | {name: value for name, value in optional.items() if value} | origin | group_field(record)


def is_ranking(rows: Sequence[Fields]) -> bool:
    """Whether `export_ranking` wrote these rows."""
    ranges = rows[0].get("comparisons")
    if not (isinstance(ranges, list) and rows[0].keys() >= {"prompt", "responses"}):
        return False
    return all(isinstance(each, dict) and "from" in each for each in ranges)


def template_kwargs(fields: Fields) -> dict[str, Any]:
    tools = {"tools": fields["tools"]} if fields.get("tools") else {}
    return dict(fields.get("chat_template_kwargs") or {}) | tools


def read_ranking(fields: Fields) -> Item:
    try:
        responses = [as_messages(response, "assistant") for response in fields["responses"]]
        item = Item(as_messages(fields["prompt"], "user"), responses, template_kwargs(fields), is_scored=True)
        for entry in fields["comparisons"]:
            if not all(entry[key] in range(len(responses)) for key in ("chosen", "from", "to")):
                raise ValueError(f"{entry} names a response that is not there")
            labels = {key: float(entry[key]) for key in ("probability", "margin", "weight") if key in entry}
            others = range(entry["from"], entry["to"] + 1)
            chosen, attribute = int(entry["chosen"]), str(entry.get("attribute", ""))
            item.comparisons += (Comparison(chosen, other, **labels, attribute=attribute) for other in others)
    except (KeyError, TypeError, ValueError) as error:
        raise Malformed(
            "comparisons", f"is not as a run wrote it ({error!r:.120}). Restore the file"
        ) from None
    item.scores = read_scores(fields, len(responses))
    if isinstance(fields.get("labels"), list):
        item.stored = _stored_record(fields, item)
    return item


def _stored_record(fields: Fields, item: Item) -> Record:
    """From a row that `export_record` wrote."""
    try:
        labels = [Label(**entry) for entry in fields["labels"]]
        for label in labels:
            is_known = label.kind == "rating" or (label.kind == "good_bad" and 0 <= label.value <= 1)
            is_finite = math.isfinite(label.value) and 0 <= label.weight < math.inf
            if not (is_known and is_finite and label.response in range(len(item.responses))):
                raise ValueError(label)
        origin, item.columns = (str(fields["source"]), int(fields["row"])), dict(fields.get("columns", {}))
    except (KeyError, TypeError, ValueError) as error:
        raise Malformed("labels", f"is not as a run wrote it ({error!r:.120}). Restore the file") from None
    item.comparisons = weighted_by(labels, item.comparisons)
    record, alone = item.record(*origin), bool(fields.get("stands_alone"))
    return replace(record, labels=labels, stands_alone=alone, group=read_group(fields))


def read_group(fields: Fields) -> int | None:
    """Undoes `group_field`."""
    text = str(fields.get(GROUP))
    return int(text, 16) if re.fullmatch("[0-7][0-9a-f]{15}", text) else None
