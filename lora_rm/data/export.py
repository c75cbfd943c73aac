"""Comparisons as TRL's pairs, which `read_records` reads back without loss."""

from collections.abc import Iterator
from typing import Any

from lora_rm.records import JUDGE, Comparison, Record

_DEFAULTS = {"margin": 0.0, "weight": 1.0, "probability": 1.0, "attribute": ""}


def strength_fields(comparison: Comparison) -> dict[str, Any]:
    """Values at their default are left out."""
    values = {name: getattr(comparison, name) for name in _DEFAULTS}
    return {name: value for name, value in values.items() if value != _DEFAULTS[name]}


def template_fields(record: Record) -> dict[str, Any]:
    options = dict(record.template_kwargs)
    fields = {"tools": options.pop("tools", None), "chat_template_kwargs": options}
    return {name: value for name, value in fields.items() if value}


def export_rows(record: Record) -> Iterator[dict[str, Any]]:
    """One row for each comparison of the reward. One of an attribute would pass for such a row."""
    return (export_pair(record, each) for each in record.comparisons if not each.attribute)


def export_pair(record: Record, comparison: Comparison) -> dict[str, Any]:
    return {
        "prompt": record.prompt,
        "chosen": record.responses[comparison.chosen],
        "rejected": record.responses[comparison.rejected],
        **strength_fields(comparison),
        **template_fields(record),
        **({JUDGE: record.judge} if record.judge else {}),
    }
