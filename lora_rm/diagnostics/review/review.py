"""`review`: read a run's data, judge its labels, and write a sheet for each source."""

import json
import logging
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lora_rm.artifacts.adapter import open_adapter
from lora_rm.config.data import DataSettings, Reading
from lora_rm.config.loading import load_config
from lora_rm.config.schema import Config
from lora_rm.data.cache import temporary_entry
from lora_rm.data.examples import Kind, TextExamples
from lora_rm.data.mistakes import place_of
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.cells import REVIEW_COLUMNS
from lora_rm.data.store import Store
from lora_rm.diagnostics.review.features import check_size, frozen_features, load_frozen
from lora_rm.diagnostics.review.groups import disagreeing_groups
from lora_rm.diagnostics.review.judging import FEWEST_LABELS, Finding, can_judge, judge, questions_in
from lora_rm.diagnostics.review.request import Request, checked_request
from lora_rm.diagnostics.review.sheets import LOCATING, Remark, Sheet
from lora_rm.display import shell_word, showing_work
from lora_rm.errors import DataError
from lora_rm.files import Name
from lora_rm.model.allocator import within_memory
from lora_rm.model.device import pick_device
from lora_rm.records import Record, text_of
from lora_rm.text.encoding import ConversationEncoder

logger = logging.getLogger(__name__)

DOUBTFUL = 0.75


@showing_work()
def review(
    run: Name,
    data: Any = None,
    *,
    output: Name | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Find the doubtful labels in a run's data, and write it as a sheet to correct and train on.

    Each label is judged by heads that were fitted to the frozen backbone on other prompts. `data` replaces
    the run's training data: a path, a frame, a `Dataset` or a list of dicts. `output` is by default
    `review.xlsx` in the run's folder, and `overwrite` lets it exist. Returns what `review --json` prints.
    """
    return review_request(checked_request(run, data, output, overwrite, settings), settings)


def review_request(request: Request, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    folder, config, sources = request.run, request.config, request.sources
    names = [each.name for each in sources]
    names = [f"{name} ({at + 1})" if names.count(name) > 1 else name for at, name in enumerate(names)]
    sheets = [
        Sheet(source, name, config.data, own)
        for source, name, own in zip(sources, names, request.paths, strict=True)
    ]

    given = load_config(None, settings)
    adapter = open_adapter(request.adapter, given.model)
    encoder = adapter.load_encoder()
    examples = TextExamples(_trainable(sheets, config.data, encoder), config.data.attributes())
    found = list(questions_in(examples))
    needs = f"at least {FEWEST_LABELS} labels of a kind, not all alike, on several prompts"
    if not (questions := list(filter(can_judge, found))):
        raise DataError(f"There is too little to review in {', '.join(names)}: it takes {needs}.")
    if left := sum(len(each.judgments) for each in found if not can_judge(each)):
        logger.warning("%d labels are not judged: that takes %s.", left, needs)
    check_size(adapter, len(examples.responses))
    ids = examples.by_prompt().response_ids()
    conversations = [examples.conversations[each] for each in ids]
    sequences = encoder.encode(conversations, config.data.max_length)
    with within_memory(pick_device(given.model), given.model.memory):
        features = frozen_features(load_frozen(adapter, encoder), sequences, given.train.token_budget)
    features = features[np.argsort(ids)]

    findings = [judge(question, features) for question in questions]
    return {
        "run": str(folder),
        "labels": [each.figures | {"groups": _groups_of(each, examples)} for each in findings],
        "sheets": [_write(sheet, findings, examples) for sheet in sheets],
        "next": _train_command(folder, config, sheets),
    }


def _trainable(
    sheets: Sequence[Sheet], settings: DataSettings, encoder: ConversationEncoder
) -> Iterator[Record]:
    """Without what training drops too: pairs with equal tokens, and chats that the template refuses."""
    for sheet in sheets:
        entry = temporary_entry(sheet.records, ReadReport(), settings, encoder)
        for reason, count in entry.dropped.items():
            logger.warning("%s: %d labels are not judged: %s.", sheet.name, count, reason)
        yield from Store({sheet.name: entry}, settings.attributes()).records()


def _groups_of(finding: Finding, data: TextExamples) -> list[dict[str, Any]]:
    is_judged = np.isfinite(finding.doubt)
    examples, columns = finding.question.judgments.select(is_judged), []
    for source, own in zip(examples.source, examples.row_columns(), strict=True):
        theirs = {name: value for name, value in own.items() if name not in REVIEW_COLUMNS}
        columns.append({"(source)": data.source_names[source], **theirs})
    return disagreeing_groups(columns, finding.doubt[is_judged] < 0.5, examples.group)


def _write(sheet: Sheet, findings: Sequence[Finding], data: TextExamples) -> dict[str, Any]:
    """A row with several labels, such as a ranking, gets the remark on its most doubtful one."""
    remarks: dict[int, Remark] = {}
    for finding in findings:
        places = finding.question.judgments.judgments[["source", "row"]].tolist()
        for index, (source, row) in enumerate(places):
            doubt = round(float(finding.doubt[index]), 3)
            is_own = data.source_names[source] == sheet.name and not math.isnan(doubt)
            if is_own and doubt > remarks.get(row, (-1,))[0]:
                hint = _hint(finding, index, data, sheet.rows[row].fields) if doubt > 0.5 else ""
                remarks[row] = doubt, hint
    sheet.write(remarks)
    doubtful = [
        {"row": sheet.rows[row].number, "doubt": doubt, "hint": hint}
        for row, (doubt, hint) in sorted(remarks.items(), key=lambda each: (-each[1][0], each[0]))
        if doubt >= DOUBTFUL
    ]
    return {"source": sheet.name, "path": str(sheet.path), "rows": len(sheet.rows), "doubtful": doubtful}


def _hint(finding: Finding, index: int, data: TextExamples, fields: dict[str, Any]) -> str:
    question, predicted = finding.question, finding.predicted[index]
    if question.kind == Kind.RATING:
        text = f"expected about {question.judgments.sign * predicted:.3g}"
    elif question.kind == Kind.GOOD_BAD:
        text = "looks good" if predicted > 0.5 else "looks bad"
    else:
        sides = question.judgments.sides[:, index][:: 1 if predicted > 0.5 else -1]
        better, worse = (
            place_of(response, fields) or repr(textwrap.shorten(text_of(response), 60))
            for response in (data.conversations[side].response for side in sides)
        )
        text = f"prefers {better} to {worse}"
    return f"{question.attribute}: {text}" if question.attribute else text


def _train_command(run: Path, config: Config, sheets: Sequence[Sheet]) -> str:
    """The run again, with each sheet in the place of its source."""
    stored, count = load_config(run).data, len(config.data.train)
    shared = config.data.changed(dict.fromkeys(LOCATING))
    changes = {
        key: getattr(shared, key)
        for key in DataSettings.model_fields
        if key not in ("train", "eval") and getattr(shared, key) != getattr(stored, key)
    }

    def described(sheet: Sheet) -> dict[str, Any]:
        source = sheet.as_source(sheet.path)
        same = {key for key in Reading.model_fields if getattr(source, key) == getattr(shared, key)}
        # Among several, a source keeps its name, by which train.best_source knows it.
        return source.model_dump(
            exclude=same | ({"alias"} if len(sheets) == 1 else set()), exclude_defaults=True
        )

    train, held = [*map(described, sheets[:count])], [*map(described, sheets[count:])]
    words = ["lora-rm", "train", str(run)]
    if [*train[0]] == ["path"]:
        words += ["--data", train[0]["path"]]
    else:
        changes["train"] = train
    if held or stored.eval:
        changes["eval"] = held
    words += [
        f"data.{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in changes.items()
    ]
    named = run if run.name not in ("", "..") else run.resolve()
    return " ".join(map(shell_word, [*words, "--output", f"{named}-reviewed"]))
