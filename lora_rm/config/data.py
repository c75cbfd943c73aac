"""Settings for what is read and how."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    FiniteFloat,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lora_rm.config.section import Section
from lora_rm.errors import ConfigError, suggest

RowFunction = Callable[[dict[str, Any]], Any]
"""Turns one of the user's rows into a row of a known shape, a list of such rows, or None to skip it."""

ROLES = (
    *("prompt", "input", "system", "history", "tools", "chosen", "rejected", "response", "responses"),
    *("winner", "votes", "score", "scores", "rank", "ranks", "order", "margin", "weight", "probability"),
    *("group", "turn", "attributes", "chat_template_kwargs"),
)
"""The keys of `columns`."""


def _text(value: object) -> object:
    """From Python, the sheet `2024` and the verdict `1` may come as numbers."""
    return str(value).lower() if isinstance(value, int | float) else value


def _check_roles(columns: object) -> object:
    for role in columns if isinstance(columns, Mapping) else ():
        if role not in ROLES:
            raise ValueError(
                f"{role!r} is not a role.{suggest(str(role), ROLES)} Write ROLE: YOUR_COLUMN, "
                f"where ROLE is one of {', '.join(ROLES)}"
            )
    return columns


Name = Annotated[str, BeforeValidator(_text)]
Columns = Annotated[dict[str, Name | list[Name] | None], BeforeValidator(_check_roles)]
Meaning = Literal["first", "second", "tie", "skip", "good", "bad"] | FiniteFloat


class Reading(Section):
    """What can be set for one source, or under `data` for all of them."""

    config: Name | None = None
    """The configuration of a Hub data set."""
    data_dir: Name | None = None
    """The folder to read inside a Hub data set or a folder, such as HelpSteer2's `preference`."""
    split: str | None = None
    """The split of a Hub data set, of a folder or of a `split` column; `all` reads every row of a file."""
    hold_out_by: Name | None = None
    """A column, such as a document, whose values never span [the hold-out](training.md#the-hold-out)."""
    sheet: Name | None = None
    """The sheet of a workbook. Needed when several hold data."""
    encoding: str | None = None
    """The encoding of a text file, such as `gbk`. UTF-8, UTF-16 and Windows-1252 need no setting."""
    format: str | RowFunction | None = None
    """The shape of the rows, such as `pairs`; from Python, also a function. By default it is detected."""
    columns: Columns = Field(default_factory=dict)
    """Which column plays which role, such as `{prompt: Question, responses: [Old, New], winner: Pick}`."""
    verdicts: dict[Name, Meaning] = Field(default_factory=dict)
    """What a verdict means (`first`, `second`, `tie`), or a label (`good`, `bad`, a number), or `skip`."""
    lower_is_better: list[str] | None = None
    """The columns in which a no or a low number is good. `[]` says none, whatever their names."""
    scale: tuple[FiniteFloat, FiniteFloat] | None = None
    """The lowest and the highest rating, such as `[1, 7]`. A rating outside them is a malformed row."""
    max_rows: int | None = Field(None, ge=1)
    """Read only this many rows from the start of a source."""

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if self.scale and self.scale[0] >= self.scale[1]:
            raise ValueError("data.scale is the lowest rating and then the highest, such as [1, 5]")
        seen = set()
        for name in self.named_columns("attributes"):
            if not name.strip():
                raise ValueError("data.columns.attributes has an empty name")
            if (spelled := re.sub(r"[\W_]+", "", name.casefold()) or name) in seen:
                raise ValueError(f"data.columns.attributes names {name!r} twice. Name it once")
            seen.add(spelled)
        return self

    def named_columns(self, role: str | None = None) -> list[str]:
        """The columns that the user gave this role, or any role."""
        values = [value for key, value in self.columns.items() if value and role in (None, key)]
        return [name for value in values for name in ([value] if isinstance(value, str) else value)]


class Source(Reading):
    path: str = Field(min_length=1)
    """A file, a folder, a glob, `-` for stdin, a Hub id, a short name such as `webgpt`, or `builtin:demo`."""
    rows: Any = Field(None, exclude=True, repr=False)
    """From Python: a list of dicts or a `datasets.Dataset`, in place of a path."""
    weight: float = Field(1.0, gt=0)
    """How often an epoch goes through this source: 2 is twice, 0.5 is half of it."""
    alias: str | None = None
    """What to call this source in reports. By default, its path."""

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return _source_fields(value, "<rows>")

    @property
    def name(self) -> str:
        parts = (self.path, self.config, self.data_dir, self.split, self.sheet)
        return self.alias or ":".join(part for part in parts if part)


def _is_source(value: object) -> bool:
    """Tell a source from one of the user's rows, which may well have a column named `path`."""
    if isinstance(value, Mapping):
        known = sum(key in Source.model_fields for key in value)
        is_row = "chosen" in value or "prompt" in value
        return ("path" in value or "rows" in value) and not is_row and 2 * known >= len(value)
    return isinstance(value, str | os.PathLike | Source | list) or hasattr(value, "features")


def _source_fields(value: Any, label: str) -> Any:
    if isinstance(value, Source):
        return value
    if isinstance(value, str | os.PathLike):
        value = {"path": value}
    elif not isinstance(value, Mapping) or hasattr(value, "column_names"):
        value = {"rows": value}
    fields = dict(value)
    if (rows := fields.get("rows")) is not None:
        if not hasattr(rows, "__iter__") or isinstance(rows, str | bytes):
            raise ValueError(f"expected a path, a list of dicts or a Dataset, got {rows!r:.80}")
        if hasattr(rows, "iterrows"):
            fields["rows"] = rows.to_dict("records")
        elif isinstance(rows, Iterator):
            fields["rows"] = list(rows)  # Rows are read more than once.
        fields.setdefault("path", label)
    return fields


def _listed(value: Any, label: str) -> list[Any]:
    if value is None:
        return []
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    items = value if is_list and (not value or _is_source(value[0])) else [value]
    return [
        _source_fields(item, f"<{label} {number}>" if len(items) > 1 else f"<{label}>")
        for number, item in enumerate(items, 1)
    ]


def as_sources(value: Any) -> list[Source]:
    """Accept one or a list of: a path, a dict of a source's settings, a list of rows, a `Dataset`."""
    try:
        return [Source.model_validate(item) for item in _listed(value, "rows")]
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise ConfigError(
            f"A data source's {key!r} is wrong: {problem['msg']}. "
            f"A source is a path, a list of rows, or a mapping of {', '.join(Source.model_fields)}."
        ) from None
    except ValueError as error:
        raise ConfigError(f"A data source is wrong: {error}.") from None


class DataSettings(Reading):
    train: list[Source] = Field(default_factory=list)
    """One source or a list. Each is a path, or `{path, split, format, columns, weight, ...}`."""
    eval: list[Source] = Field(default_factory=list)
    """Sources to evaluate on. By default, a share of each training source is held out."""
    eval_fraction: float | None = Field(None, ge=0, lt=1)
    """The share of each source that is held out when there is no `data.eval`. By default 0.1, but fewer than
    500 examples are all trained on, and [cross-validated](training.md#the-recipe)."""
    max_length: int = Field(1024, ge=8)
    """The most tokens of a prompt and its response in training."""
    labels: Literal["all", "comparisons"] = "all"
    """Learn from `all` thumbs and ratings, or only from `comparisons` between responses to one prompt."""
    on_error: Literal["stop", "skip"] = "stop"
    """Stop at a malformed row, or skip and count it."""
    ties: Literal["keep", "skip"] = "keep"
    """Train on ties, with a target of 0.5, or skip and count them."""
    equal_scores: Literal["tie", "chosen"] = "tie"
    """If a pair has equal scores: treat it as a `tie`, or still prefer the `chosen` response."""
    duplicates: Literal["keep", "skip"] = "keep"
    """Keep a repeated comparison or label as one more vote, or skip all but the first."""
    empty_responses: Literal["auto", "keep", "skip"] = "auto"
    """`auto` uses blank replies that have a label or lost a comparison, and `keep` also those that won."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _as_list(cls, value: Any, info: ValidationInfo) -> list[Any]:
        return _listed(value, f"{info.field_name} rows")

    def is_eval(self, source: Source) -> bool:
        return any(source is other for other in self.eval)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.labels == "comparisons" and self.changed(labels="all").attributes():
            raise ValueError("data.columns.attributes needs data.labels=all")
        return self

    def attributes(self) -> list[str]:
        """The head's outputs: the attributes of all the training sources, in the order named."""
        sources: list[Reading] = [*map(self.resolve, self.train)] or [self]
        names = [name for source in sources for name in source.named_columns("attributes")]
        return list(dict.fromkeys(names)) if self.labels == "all" else []

    def resolve(self, source: Source) -> Source:
        """Fill in what `source` leaves unset from the settings for all sources."""
        shared = {key: getattr(self, key) for key in Reading.model_fields}
        update = {key: value for key, value in shared.items() if value and not getattr(source, key)}
        update.pop("lower_is_better", None)
        if source.lower_is_better is None and self.lower_is_better is not None:  # Here `[]` is an answer.
            update["lower_is_better"] = self.lower_is_better
        if self.is_eval(source) and (self.split or "").startswith("train"):
            update.pop("split", None)
        # The run's attributes are looked for in a source that names other columns of its own, too.
        if source.columns and "attributes" in self.columns and "attributes" not in source.columns:
            update["columns"] = {**source.columns, "attributes": self.columns["attributes"]}
        return source.changed(update) if update else source
