"""A run's holdout.jsonl: a line for each pair, or for each ranking if pairs would repeat too much text.

If any record has labels or attributes, every line is one whole record.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from lora_rm.config.data import Source
from lora_rm.data.export import export_pair
from lora_rm.data.formats.stored import (
    GROUP,
    SCORES,
    export_ranking,
    export_record,
    group_field,
    read_group,
    read_ranking,
    read_scores,
    scores_field,
    template_kwargs,
)
from lora_rm.data.sources.rows import Row
from lora_rm.data.sources.stream import read_rows
from lora_rm.errors import DataError
from lora_rm.files import atomic_file
from lora_rm.records import Comparison, Label, Record, as_messages, digest

# "source" and "row" record where a comparison came from, so the user's columns of those names are renamed.
_RENAMED_COLUMNS = {"source": "source column", "row": "row column"}
_READ_AS_LABELS = ("probability", "margin", "weight", "tools", "chat_template_kwargs")
# Other programs read pairs, so the file may grow by this factor to have them. Rankings of four fit.
_MOST_GROWTH = 8


def write_holdout(path: Path, records: Callable[[], Iterable[Record]]) -> None:
    """`records` is called several times. A file has one form, since readers detect it from the first rows."""
    lines: Iterable[dict[str, Any]]
    if any(record.labels or any(each.attribute for each in record.comparisons) for record in records()):
        lines = map(export_record, records())
    else:
        lines = _comparison_lines(records(), as_pairs=_pairs_are_small(records()))
    with atomic_file(path) as file:
        file.writelines(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)


def _comparison_lines(records: Iterable[Record], *, as_pairs: bool) -> Iterator[dict[str, Any]]:
    for record in records:
        columns = {
            _RENAMED_COLUMNS.get(key, key): value
            for key, value in record.columns.items()
            if key not in _READ_AS_LABELS
        }
        pairs = (
            export_pair(record, each) | scores_field(record, {each.chosen: 0, each.rejected: 1})
            for each in record.comparisons
        )
        for row in pairs if as_pairs else [export_ranking(record)]:
            yield {**columns, **row, **group_field(record), "source": record.source, "row": record.row}


def _pairs_are_small(records: Iterable[Record]) -> bool:
    once = repeated = 0
    for record in records:
        shared = len(repr((record.prompt, record.template_kwargs, record.columns, record.source)))
        sizes = [len(repr(response)) for response in record.responses]
        once += shared + sum(sizes)
        repeated += sum(shared + sizes[each.chosen] + sizes[each.rejected] for each in record.comparisons)
    return repeated <= _MOST_GROWTH * once


def read_holdout(path: Path, max_rows: int | None = None) -> Iterator[Record]:
    """Without format detection, which could mistake one of the user's own columns for a label."""
    rows = read_rows(Source(path=str(path), max_rows=max_rows))
    for are_whole, run in groupby(rows, lambda row: isinstance(row.fields.get("labels"), list)):
        lines = map(_record, run)
        if are_whole:
            yield from lines
            continue
        for _, parts in groupby(lines, lambda r: (r.source, r.row, r.prompt, r.template_kwargs, r.columns)):
            yield _joined(list(parts))


def _record(row: Row) -> Record:
    fields = dict(row.fields)
    is_ranking = isinstance(fields.get("comparisons"), list)
    texts = ("prompt", "responses", "comparisons") if is_ranking else ("prompt", "chosen", "rejected")
    if missing := [key for key in texts if key not in fields]:
        raise DataError(f"{row.where} has no {missing[0]!r}. Restore the file, or give --data FILE.")
    try:
        prompt = as_messages(fields["prompt"], "user")
        if is_ranking:
            item = read_ranking(fields)
            if item.stored:
                return item.stored
            responses, comparisons = item.responses, item.comparisons
        else:
            responses = [as_messages(fields[side], "assistant") for side in ("chosen", "rejected")]
            comparisons = [Comparison(0, 1, fields.get("probability", 1.0))]
        scores = read_scores(fields, len(responses))
    except DataError as error:
        raise DataError(f"{row.where}: {error}") from None
    source, number = fields.pop("source", row.file), fields.pop("row", row.number)
    fields |= {name: fields.pop(stored) for name, stored in _RENAMED_COLUMNS.items() if stored in fields}
    not_columns = (*texts, "probability", "tools", "chat_template_kwargs", GROUP, SCORES)
    columns = {key: value for key, value in fields.items() if key not in not_columns}
    return Record(
        prompt,
        responses,
        comparisons,
        template_kwargs(fields),
        source,
        number,
        columns,
        group=read_group(fields),
        scores=scores,
    )


def _joined(parts: list[Record]) -> Record:
    """Join the pairs of one ranking into one record, which groups them even if they have no prompt."""
    if len(parts) == 1:
        return parts[0]
    responses = {digest(response): response for part in parts for response in part.responses}
    places = {key: place for place, key in enumerate(responses)}
    comparisons = []
    scores: dict[tuple[int, float], Label] = {}
    for part in parts:
        own = [places[digest(response)] for response in part.responses]
        comparisons += [replace(c, chosen=own[c.chosen], rejected=own[c.rejected]) for c in part.comparisons]
        scores |= {(own[s.response], s.value): replace(s, response=own[s.response]) for s in part.scores}
    joined = replace(parts[0], responses=list(responses.values()), comparisons=comparisons)
    return replace(joined, scores=list(scores.values()))
