"""Apply a mapping to rows. Nothing here guesses: a value is read as the mapping says, or refused."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lora_rm.data import names
from lora_rm.data.formats.items import Item, by_scores, by_share, by_votes
from lora_rm.data.formats.mapping import Mapping, ask
from lora_rm.data.formats.marks import Mark, as_scores, marks_in
from lora_rm.data.formats.messages import up_to_message
from lora_rm.data.formats.prompts import PromptReader
from lora_rm.data.formats.stored import read_ranking
from lora_rm.data.formats.values import (
    MISSING,
    NO_RATING,
    NO_VERDICT,
    Fields,
    Skip,
    as_list,
    as_number,
    canonical,
    check_count,
    field_of,
    is_blank_text,
    is_object,
    leaves,
    lookup,
)
from lora_rm.data.formats.verdicts import Verdicts
from lora_rm.data.report import ReadReport
from lora_rm.records import Comparison, Label, is_message
from lora_rm.text.values import Malformed, decode, is_blank

# Written beside an exported comparison, these would change how it is read back.
_RESERVED = re.compile("|".join(["prompt|.*(chosen|rejected).*|system.*|.*history", *names.PASSAGES]))
_RESERVED_ROLES = ("tools", "weight", "margin", "probability")
_MAX_COLUMN_CHARACTERS = 200
_FLAGS = {"true": 1, "yes": 1, "x": 1, "\N{CHECK MARK}": 1, "false": 0, "no": 0}
_BOUNDS = {"margin": (-math.inf, math.inf), "weight": (0, math.inf), "probability": (0, 1)}


class RowReader:
    """Reads rows that have these `keys`."""

    def __init__(
        self,
        mapping: Mapping,
        keys: Iterable[str],
        report: ReadReport,
        *,
        tabular: bool,
        ties_equal: bool = True,
    ) -> None:
        """`ties_equal`: a pair with equal scores is a tie."""
        keys = list(keys)
        self.mapping = mapping = mapping.with_optional(keys)
        self.report, self.tabular, self.ties_equal = report, tabular, ties_equal
        self.prompts = PromptReader(mapping, report.notes, tabular=tabular)
        self.verdicts = Verdicts(mapping, report) if mapping["responses"] else None
        self._sides, self._inner = (
            mapping["chosen"] + mapping["rejected"],
            mapping["responses"] and mapping["response"],
        )
        self._strengths = [role for role in _BOUNDS if mapping[role]]
        self._scored_by = next((role for role in ("scores", "score", "ranks", "rank") if mapping[role]), "")
        self._questions = {"": mapping["score"]} | {name: [name] for name in mapping["attributes"]}
        self._nested = [path for path in mapping.paths() if path not in keys]
        free = mapping.with_columns({"group": [], "turn": []}).free(keys)
        reserved = {name for role in _RESERVED_ROLES for name in names.OPTIONAL[role]}
        self._others = [
            k for k in free if names.plain(k) not in reserved and not _RESERVED.fullmatch(names.plain(k))
        ]
        self._images = [key for key in free if names.plain(key) in ("image", "images")]
        self.other_labels: list[str] = []
        """The columns that are named like a label, beside one that was only detected."""
        if mapping.shape == "labelled" and mapping["score"] and "score" not in mapping.named:
            self.other_labels = [k for k in free if names.without_remark(k) in (*names.SCORE, *names.THUMB)]

    def flat(self, fields: Fields) -> Fields:
        """The row with every path of the mapping as a key of its own."""
        if not self._nested:
            return fields
        found = {path: lookup(fields, path) for path in self._nested}
        return fields | {path: value for path, value in found.items() if value is not None}

    def read(self, fields: Fields) -> list[Item]:
        fields = self.flat(fields)
        if self.mapping.format == "holdout":
            items = [read_ranking(fields)]
        elif self.mapping.shape == "labelled":
            items = [self._labelled(fields)]
        elif self.mapping.shape == "pair":
            items = [self._pair(fields)]
        else:
            items = self._several(fields)
        columns = self.short_columns(fields)
        for item in items:
            item.columns = columns
        return items

    def short_columns(self, fields: Fields) -> Fields:
        return {name: fields[name] for name in self._others if _is_short(fields[name])}

    # The texts

    def entries(self, fields: Fields) -> list[tuple[str, Any]]:
        """Each response as the row has it, and its column. A chosen one comes first."""
        mapping = self.mapping
        if mapping.shape == "labelled":
            return [(column, field_of(fields, column)) for column in mapping["response"]]
        if mapping.shape == "pair":
            return [(column, each) for column in self._sides for each in self._listed(fields, column)]
        columns = mapping["responses"]
        if len(columns) == 1:
            cell = decode(field_of(fields, columns[0]))
            # Parquet gives an object a null for each key that only other rows have.
            listed = [each for each in cell.values() if each is not None] if is_object(cell) else cell
            return [(columns[0], each) for each in as_list(listed, columns[0])]
        if len(columns) == 2:
            return [(column, field_of(fields, column)) for column in columns]
        # A wide table leaves its last cells empty where a prompt has fewer responses.
        absent = (None, "") if self.tabular and mapping.shape == "choice" else (None,)
        return [(each, MISSING if fields.get(each) in absent else fields[each]) for each in columns]

    def _listed(self, fields: Fields, column: str) -> list[Any]:
        value = field_of(fields, column)
        if self.mapping.format != "best_of_n":
            return [value]
        if self.tabular and is_blank_text(value):  # A list with a blank reply would be `[""]`.
            return [MISSING]
        value = decode(value)
        is_one = not isinstance(value, list) or (value and is_message(value[0]))
        return [value] if is_one else as_list(value, column)

    def texts(self, fields: Fields, entries: Sequence[tuple[str, Any]]) -> Item:
        if not entries:
            column = self.mapping.column("responses") or self.mapping.column("chosen")
            raise Malformed(str(column), "is an empty list. Give it a response")
        check_count(len(entries), entries[0][0])
        columns, values = [column for column, _ in entries], [value for _, value in entries]
        for inner in self._inner:
            values = [lookup(value, inner) if is_object(decode(value)) else value for value in values]
        if self.mapping.turn_is_id:
            turn = self.mapping["turn"][0]
            values = [up_to_message(value, fields.get(turn)) for value in values]
            if not all(values):
                raise Malformed(turn, "is not the id of a message in this conversation. Correct it")
        if self.mapping.format == "arena_csv" and (prompt := self.mapping.column("prompt")):
            values = [_zip_turns(field_of(fields, prompt), prompt, *each) for each in entries]
            fields = fields | {prompt: None}
        for column in filter(fields.get, self._images):
            self.report.notes[f"rows whose {column!r} is not read, as the model takes only text"] += 1
        return self.prompts.read(fields, values, columns)

    # The four shapes

    def _pair(self, fields: Fields) -> Item:
        entries = self.entries(fields)
        item = self.texts(fields, entries)
        strength = {
            role: number for role in self._strengths if (number := self._number(fields, role)) is not None
        }
        if strength.get("probability", 1) < 0.5 and "probability" not in self.mapping.named:
            column = self.mapping.column("probability")
            question = f"{column!r} is {strength['probability']:g}, so either the rejected response wins, or"
            offers = [{"data.columns.probability": each} for each in (column, None)]
            raise ask(f"{question} that column is about something else.", offers)
        if columns := self.mapping["scores"]:
            good, bad = as_scores([fields.get(column) for column in columns], columns[0], {})
            if good is not None and bad is not None and good < bad:
                self.report.notes["chosen responses that score below the rejected one, kept as chosen"] += 1
            elif good is not None and good == bad and self.ties_equal and strength.get("probability", 1) == 1:
                self.report.notes[
                    "equal scores read as ties (data.equal_scores=chosen keeps the choice)"
                ] += 1
                strength |= {"probability": 0.5, "margin": 0.0}
        count = len(self._listed(fields, self.mapping["chosen"][0]))
        item.comparisons = [
            Comparison(winner, loser, **strength, attribute="")
            for winner in range(count)
            for loser in range(count, len(entries))
        ]
        return item

    def _several(self, fields: Fields) -> list[Item]:
        entries = self.entries(fields)
        if self.mapping.shape == "scored" and self.mapping["attributes"]:
            return self._each_labelled(fields, entries)
        if len(entries) < 2:
            raise Skip("fewer than two responses")
        item = self.texts(fields, entries)
        item.is_scored = self.mapping.shape == "scored"
        values = [value for _, value in entries]
        item.comparisons = self.compare(fields, values)
        if not item.comparisons:
            is_rated = item.is_scored and not self.mapping["order"]
            raise Skip("fewer than two rated responses" if is_rated else NO_VERDICT)
        item.scores, item.response_columns = self._scores(fields, values), self._own_columns(fields, values)
        margin, weight = self._number(fields, "margin"), self._weight(fields)
        if margin or weight != 1:  # The winner is first already, so a margin's sign says nothing more.
            margins = {True: 0.0, False: abs(margin or 0)}
            item.comparisons = [replace(c, margin=margins[c.is_tie], weight=weight) for c in item.comparisons]
        return [item]

    def _labelled(self, fields: Fields) -> Item:
        column = self.mapping.column("rank")
        rank = as_scores([fields.get(column)], column, {})[0] if column else None
        marks = self._marks(fields)
        if rank is None and not marks:  # Its texts are not read, so a failed request in a log is no error.
            raise Skip(NO_RATING)
        item = self.texts(fields, self.entries(fields))
        item.marks, item.rank, item.weight = marks, rank, self._weight(fields)
        for cell in map(fields.get, self.mapping["group"]):
            item.group += "\n" if is_blank(cell) else canonical(cell).rstrip(".") + "\n"
        return item

    def _each_labelled(self, fields: Fields, entries: list[tuple[str, Any]]) -> list[Item]:
        """Attributes inside each response make a labelled response of each."""
        paths, items = (*self.mapping["score"], *self.mapping["attributes"]), []
        for column, entry in entries:
            if marks := self._marks({path: lookup(entry, path) for path in paths}):
                item = self.texts(fields, [(column, entry)])
                items.append(replace(item, marks=marks, weight=self._weight(fields)))
        if not items:
            raise Skip(NO_RATING)
        return items

    # The judgments

    def compare(self, fields: Fields, entries: list[Any]) -> list[Comparison]:
        """What a row says of its several responses."""
        mapping, verdicts = self.mapping, self.verdicts
        assert verdicts
        if column := mapping.column("order"):
            return verdicts.ranking(fields, column, len(entries))
        if self._scored_by:
            return by_scores(self._numbers(fields, entries))
        if mapping.shape == "scored":
            return by_scores(range(0, -len(entries), -1))
        found = []
        if (share := self._number(fields, "probability")) is not None:
            found = by_share(share)
        elif mapping["votes"]:
            found = self._counted_votes(fields)
        elif mapping["winner"]:
            found = verdicts.compare(fields, mapping["winner"], entries)
        for name in mapping["attributes"]:
            found += [replace(each, attribute=name) for each in verdicts.compare(fields, [name], entries)]
        return found

    def _numbers(self, fields: Fields, entries: list[Any]) -> list[float | None]:
        """Each response's score or rank, turned so that higher is better."""
        role, is_rank = self._scored_by, self._scored_by.startswith("rank")
        columns, verdicts = self.mapping[role], {} if is_rank else self.mapping.verdicts
        scores = as_scores(self._one_each(fields, role, entries), columns[0], verdicts)
        sign = -1 if is_rank or self.mapping.is_reversed(columns) else 1
        return [None if score is None else sign * score for score in scores]

    def _scores(self, fields: Fields, entries: list[Any]) -> list[Label]:
        if self.mapping["order"] or not self._scored_by.startswith("score"):
            return []
        is_negated = self.mapping.is_reversed(self.mapping[self._scored_by])
        return [
            Label(index, "rating", score, is_negated=is_negated)
            for index, score in enumerate(self._numbers(fields, entries))
            if score is not None
        ]

    def _own_columns(self, fields: Fields, entries: list[Any]) -> list[Fields]:
        """Each response's short values: those inside it, and those of columns that have one for each."""
        found = [dict(leaves(each)) if isinstance(each, dict) else {} for each in map(decode, entries)]
        for name in self._others:
            cells = self._in_order(fields, fields[name])
            if isinstance(cells, list) and len(cells) == len(entries):
                for own, cell in zip(found, cells, strict=True):
                    own[name] = cell
        return [{name: cell for name, cell in own.items() if _is_short(cell)} for own in found]

    def _in_order(self, fields: Fields, cell: Any) -> Any:
        """An object with the responses' keys, as a list. Any other cell is only decoded."""
        cell = decode(cell)
        if is_object(cell) and is_object(responses := decode(fields.get(self.mapping["responses"][0]))):
            return [cell.get(key) for key, each in responses.items() if each is not None]
        return cell

    def _one_each(self, fields: Fields, role: str, entries: list[Any]) -> list[Any]:
        """A cell for each response: from inside it, from a column of its own, or from one list or object."""
        columns = self.mapping[role]
        if role in ("score", "rank"):
            return [[lookup(entry, path) for path in columns] for entry in entries]
        cells = [fields.get(column) for column in columns]
        if len(columns) == 1:
            cell = self._in_order(fields, cells[0])
            cells = [] if is_blank(cell) else as_list(cell, columns[0])
        if cells and len(cells) != len(entries):
            raise Malformed(
                columns[0], f"gives {len(cells)} {role} for {len(entries)} responses. Give one each"
            )
        return cells

    def _counted_votes(self, fields: Fields) -> list[Comparison]:
        """A column for each side, and perhaps one for ties, that holds a flag or a count."""
        columns = self.mapping["votes"]
        counts = [as_number(_FLAGS.get(canonical(fields.get(c)), fields.get(c)), c) or 0.0 for c in columns]
        for column, count, meaning in zip(columns, counts, (0, 1, -1), strict=False):
            if count < 0:
                raise Malformed(column, "is a negative count of votes. For scores, set data.columns.scores")
            if count and self.verdicts:
                self.report.count_verdict(column, self.verdicts.describe(meaning, column))
        return by_votes(counts[:2], sum(counts[2:]))

    def _marks(self, cells: Fields) -> dict[str, list[Mark]]:
        mapping, found = self.mapping, {}
        for name, columns in self._questions.items():
            marks = [mark for each in columns for mark in marks_in(cells.get(each), each, mapping.verdicts)]
            if marks and mapping.lower_is_better and mapping.is_reversed(columns):
                marks = [replace(mark, lower_is_better=True) for mark in marks]
            if marks:
                found[name] = marks
        for mark in found.get("", ()):
            if mark.notation == "number" and mark.value not in (-1, 0, 1) and self._takes_only_thumbs(mark):
                question = (
                    f"{mark.column!r} is {mark.written!r:.40}, which may be a rating, a rank or a class."
                )
                offers = [{"data.columns.score": mark.column}, {"data.columns.rank": mark.column}]
                raise ask(f"{question} data.verdicts gives classes their meanings.", offers)
        return found

    def _takes_only_thumbs(self, mark: Mark) -> bool:
        if self.mapping.format in ("thumbs", "ratings") or canonical(mark.written) in self.mapping.verdicts:
            return self.mapping.format == "thumbs"
        return "score" not in self.mapping.named and names.without_remark(mark.column) in names.THUMB

    def _weight(self, fields: Fields) -> float:
        weight = self._number(fields, "weight")
        return 1.0 if weight is None else weight

    def _number(self, fields: Fields, role: str) -> float | None:
        column, (low, high) = self.mapping.column(role), _BOUNDS[role]
        number = as_number(fields.get(column), column) if column else None
        if number is not None and not low <= number <= high:
            bounds = "0 or more" if role == "weight" else "from 0 to 1"
            raise Malformed(
                str(column), f"is {number:g}; a {role} is {bounds}. data.columns.{role}=null ignores it"
            )
        return number


def _zip_turns(questions: object, prompt: str, column: str, answers: object) -> list[Fields]:
    """In Arena's CSV, the prompt and each response are lists with an entry for every turn."""
    asked, answered = as_list(questions, prompt), as_list(answers, column)
    if len(answered) != len(asked):
        raise Malformed(column, f"has {len(answered)} turns and the prompt {len(asked)}. Give each a reply")
    return [
        {"role": role, "content": MISSING if text is None else text}
        for turn in zip(asked, answered, strict=True)
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]


def _is_short(value: object) -> bool:
    if isinstance(value, str):
        return len(value) <= _MAX_COLUMN_CHARACTERS
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
