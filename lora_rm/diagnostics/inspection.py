"""What `lora-rm inspect` finds: what was read, and what training would make of it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, TextIO

import numpy as np

from lora_rm.batching.schedule import order_options, plan_epoch
from lora_rm.batching.tree import shared_tokens
from lora_rm.config.schema import Config
from lora_rm.data.examples import AnyExamples, Examples, Indices, Kind, Mask, TextExamples
from lora_rm.data.export import export_pair, export_rows, template_fields
from lora_rm.data.reading import OnlyTestRows, read_records
from lora_rm.data.report import ReadReport
from lora_rm.data.run_columns import is_stream
from lora_rm.data.sources.split_names import ALL_SPLITS
from lora_rm.data.sources.stream import source_fingerprint
from lora_rm.data.splits import fraction_of, held_out, suits_cross_validation
from lora_rm.display import clear_progress, show_progress
from lora_rm.errors import DataError
from lora_rm.files import without_nan
from lora_rm.metrics import accuracy
from lora_rm.records import NOTICES, Conversation, Note, Record
from lora_rm.text.encoding import ConversationEncoder

CHARACTERS_PER_TOKEN = 4
"""A rule of thumb for English, for estimates where no tokenizer is given."""

_SAMPLED_STEPS = 400
_SIDES = ("chosen", "rejected")


@dataclass
class Inspection:
    name: str = ""
    report: ReadReport = field(default_factory=ReadReport)
    facts: dict[str, Any] = field(default_factory=dict)
    examples: list[dict[str, Any]] = field(default_factory=list)
    exported: int = 0

    def to_json(self) -> dict[str, Any]:
        return self.report.to_json() | self.facts | {"examples": self.examples}


def inspect_source(
    config: Config, encoder: ConversationEncoder | None, *, show: int, tokens: bool, export: TextIO | None
) -> Inspection:
    """Read the first source of `data.train`. Without an encoder, lengths are in characters."""
    source = config.data.train[0]
    try:
        return _inspect(config, encoder, show, tokens, export)
    except OnlyTestRows:
        if is_stream(source):
            raise
    # A file of test rows alone is looked at as what it is, and not as something to train on.
    whole = source.changed(split=ALL_SPLITS, alias=source.name)
    return _inspect(config.changed({"data.train": [whole]}), encoder, show, tokens, export)


def _inspect(
    config: Config, encoder: ConversationEncoder | None, show: int, tokens: bool, export: TextIO | None
) -> Inspection:
    found, settings, source = Inspection(), config.data, config.data.train[0]
    task = f"Reading {source.name}"

    def watched(records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if (wanted := show - len(found.examples)) > 0:
                found.examples += islice(_examples(record, encoder if tokens else None, config), wanted)
            if export:
                export.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in export_rows(record))
                found.exported += sum(not each.attribute for each in record.comparisons)
            show_progress(task, None, f"{found.report.rows:,} rows so far")
            yield record
        clear_progress()

    records: Iterable[Record] = watched(read_records(source, settings, found.report, "training"))
    records = chain([next(iter(records))], records)  # The shape is known after the first.
    is_holdout = "holdout" in found.report.format
    # A pipe can be read only once, and encoding is a second pass.
    is_pipe = encoder and source_fingerprint(settings.resolve(source)) is None
    kept = list(records) if is_pipe or is_holdout else None
    if is_holdout:
        config = _with_attributes_of(kept or [], config)
    text = TextExamples(records if kept is None else kept, config.data.attributes(), keep_text=False)
    if export and not found.exported:
        raise DataError(
            f"{source.name} holds no comparisons of the reward, which are all that --export "
            "writes. Its labels and attributes need no export: train on the file as it is."
        )
    pairs = text.pairs()
    found.facts = {
        "prompts": len(np.unique(text.prompt)),
        "responses": len(text.responses),
        "longer_wins": without_nan(accuracy(pairs.gaps(text.response_chars), pairs.value)),
        "max_length": settings.max_length,
        "judgments": [*_judgments(text)],
        **_evaluation_facts(text, config),
        **(
            _token_facts(config, encoder, kept, found.report)
            if encoder
            else _character_facts(_scheduled(text), config)
        ),
    }
    if found.report.labels:
        found.facts["scheduled"] = len(_scheduled(text))
    return found


def _with_attributes_of(records: list[Record], config: Config) -> Config:
    """A hold-out names its attributes itself."""
    named = (
        [each.attribute for each in r.labels] + [each.attribute for each in r.comparisons] for r in records
    )
    if not (names := [name for name in dict.fromkeys(chain.from_iterable(named)) if name]):
        return config
    return config.changed({"data.columns": {**config.data.columns, "attributes": names}})


def _scheduled(examples: AnyExamples) -> AnyExamples:
    """Steps hold the labels themselves, and not the comparisons that they imply."""
    return examples.given().examples()


def _judgments(text: Examples) -> Iterator[dict[str, Any]]:
    """What is said of the reward (`attribute` is None) and of each attribute. Plain pairs give nothing."""
    if not (text.attributes or text.is_label.any()):
        return
    for column, name in enumerate([None, *text.attributes]):
        view = text.on(column)
        if name and not len(view):
            yield {"attribute": name, "kind": None, "count": 0}
        for question in view.questions():
            kind, values = question.kind, question.judgments.value
            entry = {"attribute": name, "kind": kind.key, "count": len(values)}
            if kind == Kind.GOOD_BAD:
                yield entry | {"good": int((values > 0.5).sum()), "bad": int((values <= 0.5).sum())}
            elif kind == Kind.RATING:
                values = question.judgments.sign * values
                yield entry | {
                    "min": float(values.min()),
                    "max": float(values.max()),
                    "mean": float(values.mean()),
                }
            else:
                yield entry | {"ties": int((values == 0.5).sum())}


def _examples(
    record: Record, encoder: ConversationEncoder | None, config: Config
) -> Iterator[dict[str, Any]]:
    pairs = ({"row": record.row, **export_pair(record, each)} for each in record.comparisons)
    for example in _labelled_responses(record) if record.labels else pairs:
        names = ("response",) if record.labels else _SIDES
        if encoder:
            sides = [Conversation(record.prompt, example[side], record.template_kwargs) for side in names]
            encoded = encoder.encode(sides, config.data.max_length)
            example["tokens"] = {
                side: {
                    "ids": sequence.ids.tolist(),
                    "pieces": encoder.tokenizer.convert_ids_to_tokens(sequence.ids.tolist()),
                    "response_start": sequence.response_start,
                    "truncated": sequence.truncated,
                    "scored": _scored_token(len(sequence.ids), encoder, config),
                }
                for side, sequence in zip(names, encoded, strict=True)
            }
        yield example


def _labelled_responses(record: Record) -> Iterator[dict[str, Any]]:
    for index, response in enumerate(record.responses):
        if own := [label for label in record.labels if label.response == index]:
            labels = [
                {
                    "attribute": e.attribute or None,
                    "kind": e.kind,
                    "value": -e.value if e.is_negated else e.value,
                }
                for e in own
            ]
            weight = {} if own[0].weight == 1 else {"weight": own[0].weight}
            texts = {"prompt": record.prompt, "response": response, **template_fields(record)}
            yield {"row": own[0].row, **texts, "labels": labels, **weight}


def _scored_token(length: int, encoder: ConversationEncoder, config: Config) -> int | None:
    if config.model.pooling == "mean":
        return None
    return 0 if encoder.settings.style == "pair" else length - 1


def _evaluation_facts(text: Examples, config: Config) -> dict[str, Any]:
    settings = config.data
    if not settings.eval:
        is_few = config.leaves_steps_open() and suits_cross_validation(text, settings)
        if is_few and config.model.name:
            from lora_rm.training.settings import may_skip_steps  # It loads torch.

            is_few = may_skip_steps(config)
        is_held = held_out(text, 0 if is_few else fraction_of(settings), config.train.seed)
        held = {"prompts": len(np.unique(text.prompt[is_held])), **_sizes(text, is_held)}
        return {"held_out": held, "cross_validated": is_few}
    sources = (read_records(source, settings, ReadReport(), "evaluation") for source in settings.eval)
    other = TextExamples(chain.from_iterable(sources), settings.attributes(), keep_text=False)
    is_shared, whole = other.seen_in(text.ties()), _sizes(other, np.ones(len(other), bool))
    totals = {"of": whole["comparisons"]} | ({"of_labels": whole["labels"]} if "labels" in whole else {})
    return {
        "leaked": {"prompts": len(np.unique(other.prompt[is_shared])), **_sizes(other, is_shared), **totals}
    }


def _sizes(examples: Examples, among: Mask) -> dict[str, int]:
    single, among = examples.is_label, among & examples.judgments["starts_example"]
    labels = {"labels": int((among & single).sum())} if single.any() else {}
    return {"comparisons": int((among & ~single).sum()), **labels}


def _of_sides(examples: Examples, lengths: Indices) -> Indices:
    """Given a length for each response id: those of every example's one or two sides."""
    return np.concatenate([lengths[examples.response], lengths[examples.sides[1]][~examples.is_label]])


def _character_facts(text: Examples, config: Config) -> dict[str, Any]:
    lengths = text.responses["prompt_chars"] + text.response_chars
    is_cut = lengths > CHARACTERS_PER_TOKEN * config.data.max_length

    def distinct_characters(step: Examples) -> int:
        used = text.responses[step.response_ids()]
        first_of_prompt = np.unique(used["prompt"], return_index=True)[1]
        return int(used["chars"].sum() + used["prompt_chars"][first_of_prompt].sum())

    return {
        "lengths": _length_distribution(_of_sides(text, lengths), "characters"),
        "truncated": int(is_cut[text.sides].any(axis=0).sum()),
        "sharing": _sharing(text, text.totals(lengths), distinct_characters, config),
    }


def _token_facts(
    config: Config, encoder: ConversationEncoder, records: list[Record] | None, report: ReadReport
) -> dict[str, Any]:
    from lora_rm.data.cache import load_entry, temporary_entry  # They load pyarrow, which takes a while.
    from lora_rm.data.store import Store

    source = config.data.train[0]
    if records is None:
        entry = load_entry(source, config.data, encoder)
    else:
        entry = temporary_entry(records, report, config.data, encoder)
    store = _scheduled(Store({source.name: entry}, config.data.attributes()))
    counts, notes = store.counts(), store.notes()

    def computed_tokens(step: Examples) -> int:
        sequences = [store.sequence(index) for index in step.response_ids()]
        # An encoder attends both ways, so only whole sequences are shared.
        is_tree = encoder.settings.style == "chat" and config.train.packing != "padded"
        return shared_tokens(sequences) if is_tree else sum(len(sequence.ids) for sequence in sequences)

    return {
        "lengths": _length_distribution(_of_sides(store, store.lengths), "tokens"),
        "truncated": counts["truncated"],
        "hidden_text": counts["hidden_text"],
        "turn_markers": notes.get(Note.TURN_MARKERS, 0),
        "notices": {NOTICES[note]: count for note, count in notes.items()},
        "dropped": entry.dropped,
        "sharing": _sharing(store, store.totals(store.lengths), computed_tokens, config),
    }


def _sharing(
    data: Examples, sizes: Indices, cost: Callable[[Examples], int], config: Config
) -> dict[str, Any]:
    """What the examples of the first steps hold, and what is computed when each step is one tree."""
    order = order_options(config, data)
    plan = plan_epoch(data, epoch=0, **order)
    steps = plan[:_SAMPLED_STEPS]
    return {
        "batch_size": order["batch_size"],
        "steps": len(plan),
        "steps_measured": len(steps),
        "in_pairs": sum(int(sizes[step].sum()) for step in steps),
        "computed": sum(cost(data.select(step)) for step in steps),
    }


def _length_distribution(lengths: Indices, unit: str) -> dict[str, Any]:
    """Quantiles, and a histogram whose bins double in width: each counts lengths up to its bound."""
    if not lengths.size:
        return {"unit": unit, "median": 0, "p95": 0, "max": 0, "histogram": []}
    powers = np.ceil(np.log2(np.maximum(lengths.ravel(), 1))).astype(np.int64)
    median, high = np.percentile(lengths, [50, 95], method="lower").tolist()
    counts = np.bincount(powers).tolist()
    histogram = [{"up_to": 2**power, "count": counts[power]} for power in range(powers.min(), len(counts))]
    return {"unit": unit, "median": median, "p95": high, "max": int(lengths.max()), "histogram": histogram}
