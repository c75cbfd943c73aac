"""`lora-rm inspect`: show how a data file is read."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from lora_rm.cli.common import counted, print_json, say, split_arguments, stderr, stdout
from lora_rm.cli.options import AsJson, OverwriteFiles
from lora_rm.display import printable
from lora_rm.errors import ConfigError

if TYPE_CHECKING:
    from lora_rm.diagnostics.inspection import Inspection

_SHOWN_CHARACTERS = 300
_BAR = 40


def command(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="FILE [KEY=VALUE]...", help="A file, folder, glob or Hub id; '-' is stdin."),
    ],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Count tokens with this backbone's or run's tokenizer.")
    ] = None,
    show: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="Show N examples in full; with --model, their tokens too."),
    ] = None,
    eval_data: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="Count the prompts that this data shares.")
    ] = None,
    export: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write JSON Lines in TRL's shape; '-' is stdout.")
    ] = None,
    overwrite: OverwriteFiles = False,
    as_json: AsJson = False,
) -> None:
    """Show how a data file is read, and what is in it."""
    from lora_rm.diagnostics.inspect import inspect_data

    files, settings = split_arguments(arguments)
    if len(files) != 1:
        raise ConfigError(
            f"inspect takes one FILE, got {len(files)}: {' '.join(files):.200}. To read several files as one "
            "source, give their folder or a glob in quotes. Settings are written KEY=VALUE."
        )
    if as_json and export == "-":
        raise ConfigError("--json and --export - would both write to stdout. Give --export a file.")
    found = inspect_data(files, model, show, eval_data or None, export, overwrite, settings)
    if as_json:
        print_json(found.to_json())
    else:
        for line in _lines(files[0], found, whole=bool(show)):
            (stderr if export == "-" else stdout).print(line, soft_wrap=True)
    found.report.warn(files[0])
    if export and export != "-":
        say(f"Wrote {counted(found.exported, 'comparison')} to {export}.", stderr)


def _line(label: str, text: str, style: str = "bold") -> Text:
    """A label and its text, with later lines indented so that users' text cannot pass for a label."""
    label = printable(label).replace("\n", " ")
    return Text.assemble(
        (f"{label:<13} " if text else label, style), printable(text).replace("\n", "\n" + " " * 14)
    )


def _share(count: int, total: int, noun: str = "comparisons") -> str:
    return f"{count:,} of {total:,} {noun} ({count / max(total, 1):.1%})"


def _lines(name: str, found: "Inspection", whole: bool) -> Iterator[Text]:
    from lora_rm.data.formats.mapping import as_arguments

    for example in found.examples:
        yield from _example_lines(example, whole)
        yield Text()
    report, facts = found.report, found.facts
    yield _line("Source", name)
    yield _line("Read", "\n".join(line.replace("\n", " ") for line in report.lines()))
    for settings in report.mappings:
        yield _line("Mapping", as_arguments(settings))
    yield from _judgment_lines(found)
    yield _line(
        "Distinct", f"{counted(facts['prompts'], 'prompt')}, {counted(facts['responses'], 'response')}"
    )
    repeats = [counted(report.repeated_labels, "duplicate label")] * bool(report.labels)
    if report.comparisons:
        repeats += [counted(report.duplicates, "duplicate"), counted(report.contradictions, "contradiction")]
    yield _line("Repeats", ", ".join(repeats))
    if facts["longer_wins"] is not None:
        yield _line("Longer wins", f"{facts['longer_wins']:.1%} of the time, by characters, ties left out")
    if leaked := facts.get("leaked"):
        shared = f"{counted(leaked['prompts'], 'prompt')} shared with the evaluation data"
        yield _line("Leaks", f"{shared}: {_part(leaked, leaked['of'], leaked.get('of_labels', 0))} there")
    elif facts["cross_validated"]:
        text = "none: so few examples are cross-validated"
        if facts["lengths"]["unit"] != "tokens":  # No model was named.
            text += ". By default, an encoder or a trained reward model holds out a tenth"
        yield _line("Hold-out", text)
    else:
        held = facts["held_out"]
        size = f"{counted(held['prompts'], 'prompt')}, {_part(held, report.comparisons, report.labels)}"
        yield _line("Hold-out", size if held["prompts"] else "none: every example is trained on")
    yield from _length_lines(
        facts, facts.get("scheduled", report.comparisons), "examples" if report.labels else "comparisons"
    )


def _part(sizes: dict[str, int], comparisons: int, labels: int) -> str:
    shares = [_share(sizes["labels"], labels, "labelled responses")] if labels else []
    return " and ".join(shares + [_share(sizes["comparisons"], comparisons)] * bool(comparisons))


def _judgment_lines(found: "Inspection") -> Iterator[Text]:
    from lora_rm.data.formats.mapping import how_to_take

    for each in found.facts["judgments"]:
        count = each["count"]
        if each["kind"] == "good_bad":
            text = f"{each['good']:,} good ({each['good'] / count:.1%}) and {each['bad']:,} bad"
        elif each["kind"] == "rating":
            text = (
                f"{counted(count, 'rating')} from {each['min']:g} to {each['max']:g}, mean {each['mean']:.2f}"
            )
        elif count:
            text = f"{counted(count, 'comparison')}, {each['ties']:,} of them ties"
        else:
            text = "no values in this source"
        yield (
            _line("Attribute", f"{each['attribute']}: {text}") if each["attribute"] else _line("Labels", text)
        )
    if unused := found.report.unused_ratings:
        role = "winner" if "responses" in found.report.columns else "score"
        used = [each["attribute"] for each in found.facts["judgments"] if each["attribute"]]
        if not used and (column := found.report.columns.get(role)) and ", " not in column:
            used = [column]
        yield _line("Unused", how_to_take(unused, used, role))


def _length_lines(facts: dict[str, Any], total: int, noun: str) -> Iterator[Text]:
    from lora_rm.diagnostics.inspection import CHARACTERS_PER_TOKEN

    lengths, sharing = facts["lengths"], facts["sharing"]
    unit = lengths["unit"]
    summary = f"median {lengths['median']:,}, 95th percentile {lengths['p95']:,}, longest {lengths['max']:,}"
    yield _line(
        "Lengths", f"prompt and response in {unit}{', after cutting' * (unit == 'tokens')}: {summary}"
    )
    tallest = max((row["count"] for row in lengths["histogram"]), default=1)
    for row in lengths["histogram"]:
        bar = "#" * -(-row["count"] * _BAR // tallest)
        yield _line("", f"up to {row['up_to']:>7,} {row['count']:>9,} {bar}".rstrip())

    cut = f"{_share(facts['truncated'], total, noun)} at data.max_length={facts['max_length']}"
    if unit != "tokens":
        cut = f"about {cut}, estimated at {CHARACTERS_PER_TOKEN} characters a token; --model counts exactly"
    yield _line("Cut", cut)
    for reason, count in facts.get("dropped", {}).items():
        yield _line("Dropped", f"{_share(count, total, noun)}: {reason}")
    if facts.get("hidden_text"):
        yield _line("Hidden", f"{_share(facts['hidden_text'], total, noun)} lose text to the chat template")
    for notice, count in facts.get("notices", {}).items():
        yield _line("Template", f"in {_share(count, total, noun)} {notice}")
    if sharing["computed"]:
        apart = "in pairs" if noun == "comparisons" else "one by one"
        batches = "batch" if sharing["steps"] == 1 else "batches"
        is_sample = sharing["steps_measured"] < sharing["steps"]
        yield _line(
            "Sharing",
            f"{sharing['in_pairs'] / sharing['computed']:.1f} times fewer {unit}: {sharing['computed']:,} to "
            f"compute for {sharing['in_pairs']:,} {apart}, counted over "
            + f"{sharing['steps_measured']:,} of " * is_sample
            + f"{sharing['steps']:,} {batches} of {sharing['batch_size']}",
        )


def _example_lines(example: dict[str, Any], whole: bool) -> Iterator[Text]:
    is_tie = example.get("probability") == 0.5
    details = [f"{key} {example[key]:g}" for key in ("probability", "margin", "weight") if key in example]
    said = [*map(_label_text, example.get("labels", ()))]
    if "attribute" in example:
        said.append(f"on {example['attribute']}")
    yield _line(f"Row {example['row']}", ", ".join(said + ["a tie"] * is_tie + details))
    for key in ("tools", "chat_template_kwargs"):
        if key in example:
            yield _line("  template", _shorten(f"{key}: {example[key]}", whole), "cyan")
    for message in example["prompt"]:
        yield _line(f"  {message['role']}", _shorten(_content(message), whole), "cyan")
    pair = [("chosen", "first", "green"), ("rejected", "second", "red")]
    for side, label, style in [("response", "response", "green")] if "labels" in example else pair:
        turns = example[side]
        text = "\n".join(f"[{turn['role']}] " * (len(turns) > 1) + _content(turn) for turn in turns)
        yield _line(f"  {label if is_tie else side}", _shorten(text, whole), style)
        if tokens := example.get("tokens", {}).get(side):
            yield from _token_lines(tokens)


def _label_text(label: dict[str, Any]) -> str:
    if label["kind"] == "rating":
        return f"{label['attribute'] or 'rating'} {label['value']:g}"
    return f"{label['attribute'] or ''} {'good' if label['value'] else 'bad'}".lstrip()


def _content(message: dict[str, Any]) -> str:
    from lora_rm.text.messages import REASONING_KEYS

    fields = [f"{key}: {message[key]}" for key in (*REASONING_KEYS, "tool_calls") if message.get(key)]
    return "\n".join(filter(None, [message.get("content"), *fields]))


def _shorten(text: str, whole: bool) -> str:
    left_out = len(text) - _SHOWN_CHARACTERS
    return text if whole or left_out < 40 else f"{text[:_SHOWN_CHARACTERS]} [{left_out:,} more characters]"


def _token_lines(tokens: dict[str, Any]) -> Iterator[Text]:
    pieces, start = [str(piece).replace("\n", "\\n") for piece in tokens["pieces"]], tokens["response_start"]
    yield _line("    prompt", " ".join(pieces[:start]), "dim")
    yield _line("    response", " ".join(pieces[start:]), "dim")
    at = tokens["scored"]
    if at is None:
        scored = "the mean over the response's tokens"
    else:
        scored = f"{pieces[at]} (id {tokens['ids'][at]}), token {at + 1:,}"
    yield _line("    scored", f"{scored} of {len(pieces):,}{', after cutting' * tokens['truncated']}", "dim")
