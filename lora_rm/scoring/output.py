"""From rows to results: score them, pick the best, filter, and write the rows and the pairs among them."""

import logging
import math
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from typing import Any

from lora_rm.data.writing import SHEETS, Table, check_fits_workbook, open_table
from lora_rm.display import clear_progress, counted, show_progress
from lora_rm.errors import ConfigError
from lora_rm.records import digest
from lora_rm.scoring.batch import score_rows
from lora_rm.scoring.fields import AddedFields, preference_pair
from lora_rm.scoring.journal import Journal, open_journal
from lora_rm.scoring.options import Options
from lora_rm.scoring.results import FLAGS, check_worst_case, count_flags
from lora_rm.scoring.rows import CandidateRow
from lora_rm.scoring.scorer import Scorer
from lora_rm.scoring.selection import Choice, best_score, choose, keep_highest

logger = logging.getLogger(__name__)

_FLAG_WARNINGS = {
    "truncated": "{count} of {total} responses were cut to {max_length} tokens with their prompt; their rows "
    "are marked as truncated.",
    "hidden_text": "The chat template drops part of {count} of {total} responses or their prompts, such as a "
    "<think> block or a tool call; it was not scored.",
    "turn_markers": "{count} of {total} responses or their prompts spell a turn marker of the template; it "
    "was read as text.",
}


class Scoring:
    """One pass over some rows, and what it counts."""

    def __init__(self, scorer: Scorer, options: Options) -> None:
        check_worst_case(options.worst_case, len(scorer.models))
        has_probability = all(each.scale_of("", "good_bad") for each in scorer.readouts)
        if options.min_probability is not None and not has_probability:
            raise ConfigError(
                "--min-probability needs a model that was trained on good/bad labels, with its own mix. "
                "This one gives no probability: use --min-reward or --top."
            )
        self.scorer, self.options = scorer, options
        self.counts: Counter[str] = Counter()
        self.first_fields: list[str] = []
        self.first_added: list[str] = []
        """The first row's own names and those added to it: the columns of a result that keeps no row."""

    def results(
        self,
        rows: Iterable[CandidateRow],
        *,
        total: int | None = None,
        for_sheet: bool = False,
        journal: Journal | None = None,
        shows_progress: bool = True,
    ) -> Generator[tuple[CandidateRow, dict[str, Any]], None, None]:
        """Each row that is kept, in order, with the fields to add to it. It writes `options.pairs` too.

        Close the iterator if it is not read to its end, which removes the unfinished pairs.
        """
        options, counts, fields = self.options, self.counts, AddedFields(self.options, for_sheet)

        def scored() -> Iterator[CandidateRow]:
            flags = {name: getattr(options, name) for name in ("normalize", "explain", "worst_case")}
            for row in score_rows(self.scorer, rows, journal=journal, **flags):
                counts.update(count_flags(row.scores), rows=1, responses=len(row.scores))
                # A clash of names shows here, since a row may be written only after the whole file is scored.
                added = fields.of(Choice(row))
                if counts["rows"] == 1:
                    self.first_fields, self.first_added = list(row.fields), list(added)
                if shows_progress:
                    show_progress("Scoring", total and counts["rows"] / total, counted(counts["rows"], "row"))
                yield row
            clear_progress()

        is_grouped = options.best or options.pairs
        choices = choose(scored(), options.worst_case) if is_grouped else map(Choice, scored())
        lowest_kept = math.inf
        with open_table(options.pairs) if options.pairs else nullcontext() as pairs:
            for choice in keep_highest(self._pairing(choices, pairs) if pairs else choices, options):
                counts["kept"] += 1
                reward = best_score(choice.row, options.worst_case).value(options.worst_case)
                lowest_kept = min(lowest_kept, reward)
                yield choice.row, fields.of(choice)
        self._report(lowest_kept)

    def write(self, rows: Iterable[CandidateRow], output: Path, inputs: Sequence[Path] = ()) -> None:
        """The file appears only when it is whole. Parquet keeps the column types of `inputs`."""
        suffix = output.suffix.lower()
        if suffix == ".xlsx" and not self.options.filters:
            rows = map(_fitting_workbook, rows)
        with ExitStack() as stack:
            journal = None
            if output.is_file() or not output.exists():
                journal = stack.enter_context(open_journal(output.resolve(), self._identity()))
            table = stack.enter_context(open_table(output, like=inputs))
            results = self.results(rows, for_sheet=suffix in SHEETS, journal=journal)
            for row, added in stack.enter_context(closing(results)):
                table.write(row.fields | added)
                if journal is None:
                    table.file.flush()
            table.add_columns(self.first_fields + self.first_added)

    def summary(self) -> dict[str, int]:
        """What `score --output FILE --json` prints."""
        names = ["rows", "kept", "responses", *FLAGS, *(["pairs"] if self.options.pairs else [])]
        names.remove("refused")  # Such a row stops the command.
        return {name: self.counts[name] for name in names}

    def _pairing(self, choices: Iterable[Choice], pairs: Table) -> Iterator[Choice]:
        for choice in choices:
            if choice.extremes:
                pair = preference_pair(*choice.extremes, self.options)
                self.counts["pairs" if pair else "no_pair"] += 1
                if pair:
                    pairs.write(pair)
            yield choice

    def _identity(self) -> int:
        """All that decides the saved scores. The probes tell of the weights and of the compute type."""
        scorer, options = self.scorer, self.options
        flags = options.normalize, options.explain, options.explain and options.worst_case
        return digest(
            [scorer.fingerprint(), scorer.probe_values().round(3).tolist(), scorer.max_length, flags]
        )

    def _report(self, lowest_kept: float) -> None:
        counts, options = self.counts, self.options
        if not counts["rows"]:
            logger.warning("The input has no rows.")
        elif not counts["kept"]:
            logger.warning("No row is kept. Score without a filter to see what the rows reach.")
        elif options.filters:
            kept = counts["kept"], counts["rows"], lowest_kept
            logger.info("Kept %d of %d rows, with rewards from %.6g up.", *kept)
        for flag, text in _FLAG_WARNINGS.items():
            if count := counts[flag]:
                logger.warning(
                    text.format(count=count, total=counts["responses"], max_length=self.scorer.max_length)
                )
        if options.pairs:
            logger.info(
                "Wrote %d pairs to %s; %d prompts had no two responses more than %g apart.",
                *(counts["pairs"], options.pairs, counts["no_pair"], options.min_gap),
            )


def _fitting_workbook(row: CandidateRow) -> CandidateRow:
    check_fits_workbook(row.fields, row.where)
    return row
