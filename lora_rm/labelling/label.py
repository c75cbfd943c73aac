"""`lora_rm.label`."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from lora_rm.artifacts.protection import check_file_outputs, files_read
from lora_rm.config.data import DataSettings, Source, as_sources
from lora_rm.config.loading import load_config
from lora_rm.data import judged
from lora_rm.data.formats.mapping import LABEL_ROLES
from lora_rm.data.reading import SAMPLE_ROWS
from lora_rm.data.writing import SUFFIXES, as_json, check_fits_workbook, open_table, write_table
from lora_rm.display import counted, showing_work
from lora_rm.errors import ConfigError, DataError, LoraRMError
from lora_rm.files import Name, writing_to
from lora_rm.labelling.answers import FAILED, Answer
from lora_rm.labelling.asking import SavedAnswers, ask_all
from lora_rm.labelling.endpoint import Endpoint, checked_url
from lora_rm.labelling.quality import describe, measure
from lora_rm.labelling.questions import Guideline, Question
from lora_rm.labelling.rows import JudgedRow, read_judged_rows

logger = logging.getLogger(__name__)

_BYTES_A_TOKEN = 4


@showing_work()
def label(
    data: Any,
    *,
    judge: str,
    judge_model: str,
    guideline: Name,
    output: Name,
    limit: int | None = None,
    parallel: int = 8,
    ask_again: bool = False,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write the rows of `data` to `output` with a judge's labels. Return what `lora-rm label --json` prints.

    `data` is a path, a frame, a `Dataset` or a list of dicts. `judge` is the URL of an OpenAI-compatible
    endpoint, whose key is read from LORA_RM_JUDGE_KEY. The other keywords are the command's flags.
    """
    url, config, sources = checked_url(judge), load_config(None, settings), as_sources(data)
    guideline, output = Path(guideline).expanduser(), Path(output).expanduser()
    _check_arguments(sources, output, limit, parallel)
    source, rules = config.data.resolve(sources[0]), Guideline.read(guideline)
    if callable(source.format):
        raise ConfigError("The result could not be read without the function in data.format. Apply it first.")
    reads = files_read(config, sources)
    check_file_outputs({"--output": output}, [*reads, guideline], overwrite)

    all_rows, source = read_judged_rows(source, config.data, rules.criteria)
    rows = all_rows[:limit]
    shared = _shared_cells(judge_model, source)
    _check_rows(all_rows, source, output)
    _check_reads_back(all_rows[:SAMPLE_ROWS], shared, output, config.data)
    questions = {each.key: each for row in rows for each in row.questions(rules)}
    if not questions:
        raise DataError("There is nothing to judge. A row needs one response, or two that differ.")
    saved = SavedAnswers(url, judge_model)
    answers = {key: each for key, each in saved.among(questions).items() if not (ask_again and each.problem)}
    needed = [each for key, each in questions.items() if key not in answers]
    if rules.criteria:
        logger.info("Criteria, each asked beside the guideline as a whole: %s.", ", ".join(rules.criteria))
    earlier = f" {counted(len(answers), 'earlier answer')} will be used." if answers else ""
    logger.info("Judging %s takes %s.%s", counted(len(rows), "row"), _cost(needed), earlier)
    if len(rows) < len(all_rows):
        whole = [each for row in all_rows for each in row.questions(rules)]
        logger.info("Without --limit, all %s rows take %s.", f"{len(all_rows):,}", _cost(whole))

    endpoint = Endpoint(url, judge_model)
    with endpoint.client:
        if needed:
            endpoint.connect()
            ask_all(endpoint, needed, saved, answers, parallel)

    cells = [row.decide(rules, answers) for row in rows]
    _report_problems(answers)
    if not any(row.verdicts for row in rows):
        raise LoraRMError("The judge labelled no row, so nothing is written. Try another --judge-model.")
    with writing_to(output), open_table(output, like=reads) as table:
        table.add_columns(name for row in rows for name in row.own)
        for row, added in zip(rows, cells, strict=True):
            table.write(row.own | added | shared)
    unlabelled = Counter(row.problem for row in rows if not row.verdicts)
    summary = {
        "output": str(output),
        "rows": len(rows),
        "labelled": len(rows) - unlabelled.total(),
        "unlabelled": dict(unlabelled),
        "labelled_by_people": sum(bool(row.by_people) for row in rows),
        "criteria": rules.criteria,
        "calls": len(needed),
        "tokens": endpoint.tokens,
        "saved_answers": str(saved.path),
        **measure(all_rows, source),
    }
    for line in describe(summary, shared[judged.MODEL]):
        logger.info("%s", line)
    return summary


def _check_arguments(sources: Sequence[Source], output: Path, limit: int | None, parallel: int) -> None:
    if len(sources) != 1:
        raise ConfigError(f"label takes one source with some rows, and got {len(sources)}.")
    if output.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"--output {output} should end in one of {', '.join(SUFFIXES)}.")
    for flag, value in (("--limit", limit), ("--parallel", parallel)):
        if value is not None and value < 1:
            raise ConfigError(f"{flag} should be 1 or more, and is {value}.")


def _check_rows(rows: Sequence[JudgedRow], source: Source, output: Path) -> None:
    """What would otherwise show only after the calls are paid for."""
    named = [name for role in LABEL_ROLES for name in source.named_columns(role)]
    if named and not any(row.by_people for row in rows):
        raise DataError(f"data.columns names {named[0]!r}, and no row of {source.name} has a label there.")
    for row in rows if output.suffix.lower() == ".xlsx" else ():
        check_fits_workbook(row.own, row.where)


def _check_reads_back(
    rows: Sequence[JudgedRow], shared: dict[str, str], output: Path, settings: DataSettings
) -> None:
    """A table holds nested data as text, which may be read otherwise."""
    with TemporaryDirectory() as folder, suppress(DataError):
        trial = Path(folder) / output.name
        write_table(trial, (row.own | judged.as_cells([], "") | shared for row in rows))
        again, _ = read_judged_rows(Source(path=str(trial)), settings, [])
        if [row.subjects for row in again] == [row.subjects for row in rows]:
            return
    raise ConfigError(f"These rows would not read the same from --output {output}. Write a .jsonl file.")


def _cost(questions: Sequence[Question]) -> str:
    if not questions:
        return "no call"
    tokens = sum(len(each.message().encode()) for each in questions) / _BYTES_A_TOKEN
    return f"{counted(len(questions), 'call')}, with about {int(float(f'{tokens:.2g}')):,} tokens of input"


def _shared_cells(model: str, source: Source) -> dict[str, str]:
    # A local server may know its model by a path, which must not reach a model card.
    cells = {judged.MODEL: PurePath(model).name if PurePath(model).is_absolute() else model}
    if given := source.model_dump(include={*judged.STORED_SETTINGS}, exclude_defaults=True):
        cells[judged.SETTINGS] = as_json(given)
    return cells


def _report_problems(answers: Mapping[int, Answer]) -> None:
    problems = Counter(answer.problem for answer in answers.values() if answer.problem)
    for problem, count in problems.items():
        example = next(answer.reason for answer in answers.values() if answer.problem == problem)
        fix = "The same command makes them again" if problem == FAILED else "--ask-again repeats them"
        logger.warning(
            "%s of %s gave no label (%s), such as %r. %s.",
            *(f"{count:,}", counted(len(answers), "call"), problem, example[-200:], fix),
        )
