"""The user's rows: what is asked about each, and the columns that the answers add."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, permutations, product

from lora_rm.config.data import DataSettings, Source
from lora_rm.data import judged
from lora_rm.data.detection.sample import Sample
from lora_rm.data.formats.items import Item
from lora_rm.data.formats.values import Fields, Skip
from lora_rm.data.reading import SAMPLE_ROWS
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.rows import Row
from lora_rm.data.sources.stream import read_rows
from lora_rm.errors import DataError
from lora_rm.labelling.answers import Answer
from lora_rm.labelling.questions import Guideline, Question, subjects
from lora_rm.records import Conversation
from lora_rm.text.values import Malformed

_CELL_CHARACTERS = 16_000  # A workbook holds that many, even of those that count twice.


@dataclass
class JudgedRow:
    where: str
    own: Fields
    conversations: list[Conversation] = field(default_factory=list)
    by_people: list[Item] = field(default_factory=list)
    subjects: list[tuple[int, ...]] = field(default_factory=list)
    problem: str = "fewer than two different responses"
    """Why it has no label, if it ends up with none."""
    verdicts: list[tuple[str, judged.Statement, bool]] = field(default_factory=list)
    """Each with its criterion, and whether the two orders disagreed."""

    def _orders(self, guideline: Guideline, criterion: str, places: tuple[int, ...]) -> Iterator[Question]:
        for order in permutations(places):
            yield Question(guideline, criterion, [self.conversations[place] for place in order])

    def questions(self, guideline: Guideline) -> Iterator[Question]:
        for criterion, places in product(("", *guideline.criteria), self.subjects):
            yield from self._orders(guideline, criterion, places)

    def decide(self, guideline: Guideline, answers: Mapping[int, Answer]) -> Fields:
        """Fill in `verdicts`, and return the cells to add."""
        cells: Fields = {}
        for criterion in ("", *guideline.criteria):
            statements, reasons = [], []
            for places in self.subjects:
                given = [answers[each.key] for each in self._orders(guideline, criterion, places)]
                chances = [answer.chance for answer in given if answer.chance is not None]
                if failed := [answer for answer in given if answer.problem]:
                    self.problem = failed[0].problem
                    reasons.append(f"No label ({failed[0].problem}): {failed[0].reason}")
                    continue
                statement, is_flipped = _combined(places, chances)
                self.verdicts.append((criterion, statement, is_flipped))
                statements.append(statement)
                reasons.append(_reason(places, given[0]))
                if is_flipped:
                    reasons.append(_reason(places[::-1], given[1]))
            cells |= judged.as_cells(statements, criterion)
            cells[judged.column(judged.REASON, criterion)] = "\n\n".join(reasons)[:_CELL_CHARACTERS] or None
        return cells


def _combined(places: tuple[int, ...], chances: list[float]) -> tuple[judged.Statement, bool]:
    if len(places) == 1:
        return judged.Statement(places[0], None, chances[0]), False
    one, other = chances[0], 1 - chances[1]
    is_flipped = (one > 0.5, one < 0.5) != (other > 0.5, other < 0.5)
    return judged.Statement(places[0], places[1], 0.5 if is_flipped else (one + other) / 2), is_flipped


def _reason(places: tuple[int, ...], answer: Answer) -> str:
    """The judge calls any two responses A and B."""
    if len(places) == 1 or places == (0, 1):
        return answer.reason
    return f"(Here A is {judged.LETTERS[places[0]]}, and B is {judged.LETTERS[places[1]]}.) {answer.reason}"


def read_judged_rows(
    source: Source, settings: DataSettings, criteria: list[str]
) -> tuple[list[JudgedRow], Source]:
    """Read as training will read the result. The source gains the settings that an earlier result holds."""
    rows: list[JudgedRow] = []
    for _, of_file in groupby(read_rows(source), key=lambda row: row.file):
        found = list(of_file)
        head = found[:SAMPLE_ROWS]
        source = judged.with_stored_settings(source, head[0].fields)
        attributes = list(dict.fromkeys(source.named_columns("attributes") + criteria))
        as_trained = source.changed(columns=source.columns | ({"attributes": attributes} if criteria else {}))
        try:
            sample = Sample([row.fields for row in head], head[0].tabular)
            reader = judged.JudgedReader(sample, as_trained, settings, ReadReport())
        except DataError as error:
            raise DataError(f"{head[0].where}: {error}") from None
        rows += (_read(row, reader, settings) for row in found)
    if not rows:
        raise DataError(f"{source.name} has no rows. Check that it is the right file.")
    return rows, source


def _read(row: Row, reader: judged.JudgedReader, settings: DataSettings) -> JudgedRow:
    own = judged.own_fields(row.fields)
    if len(own) < len(row.fields) and not judged.is_judged(row.fields):
        taken = next(name for name in row.fields if name not in own)
        raise DataError(f"{row.where} has a column {taken!r}, and the result needs that name. Rename yours.")
    try:
        found = reader.candidates(own)
        return JudgedRow(row.where, own, found.conversations, reader.by_people(own), list(subjects(found)))
    except Skip as reason:
        return JudgedRow(row.where, own, problem=str(reason))
    except Malformed as error:
        if settings.on_error == "skip":
            return JudgedRow(row.where, own, problem="malformed")
        raise DataError(f"{row.where}: {error} data.on_error=skip leaves such rows unlabelled.") from None
    except DataError as error:
        raise DataError(f"{row.where}: {error}") from None
