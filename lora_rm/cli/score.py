"""`lora-rm score`."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich.table
import typer
from rich.text import Text

from lora_rm.cli.common import counted, print_json, say, split_models, stderr, stdout
from lora_rm.cli.options import Models, Normalize, OverwriteFiles, WorstCase
from lora_rm.display import printable
from lora_rm.errors import ConfigError
from lora_rm.files import writing_to

if TYPE_CHECKING:
    from lora_rm.scoring.rows import CandidateRow

_OTHER_KINDS = (".gz", ".tsv")
# Blue and orange, which colour-blind readers can tell apart, from no effect to the largest.
_RAISES = ("", "black on #d7e7ff", "black on #afd7ff", "black on #5fafff")
_LOWERS = ("", "black on #ffebd7", "black on #ffd7af", "black on #ffaf5f")


def command(
    arguments: Models,
    data: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="The rows to score; - is stdin; repeatable.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A prompt to score, in place of --data.")
    ] = None,
    response: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A response to --prompt; repeatable.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write .jsonl, .csv, .xlsx or .parquet. If stopped, the same command continues.",
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Tell how much each sentence adds to the reward.")
    ] = False,
    min_reward: Annotated[
        float | None, typer.Option(metavar="REWARD", help="Keep only the rows that reach this reward.")
    ] = None,
    min_probability: Annotated[
        float | None, typer.Option(metavar="P", help="Keep only the rows that are this likely to be good.")
    ] = None,
    top: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Keep only this share of the rows, such as 0.25.")
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="Add the index of the top response.")] = False,
    pairs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write each prompt's best and worst, for DPO.")
    ] = None,
    min_gap: Annotated[
        float, typer.Option(metavar="GAP", help="Write only pairs whose rewards differ by more.")
    ] = 0.0,
    normalize: Normalize = False,
    worst_case: WorstCase = False,
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Put this before the names of the added fields.")
    ] = "",
    overwrite: OverwriteFiles = False,
    overwrite_fields: Annotated[
        bool, typer.Option("--overwrite-fields", help="Replace a row's own fields of the same names.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON Lines on a terminal too; with --output, the counts.")
    ] = False,
) -> None:
    """Add rewards to rows, explain them, or keep the best rows."""
    from lora_rm.scoring.options import Options

    models, settings = split_models(arguments, "score runs/demo --data answers.jsonl")
    if (not data) == (prompt is None) or (prompt is None) != (not response):
        raise ConfigError("Give either --data FILE, or --prompt TEXT with one or more --response TEXT.")
    output = None if output == Path("-") else output
    output, pairs = (path and path.expanduser() for path in (output, pairs))
    filters = min_reward, top, min_probability
    options = Options(
        normalize, worst_case, best, pairs, min_gap, prefix, overwrite_fields, explain, *filters
    )
    outputs = {"--output": output, "--pairs": pairs}
    for flag, path in outputs.items():
        if path and (path.is_dir() or path.name == "-" or path.suffix in _OTHER_KINDS):
            raise ConfigError(
                f"{flag} {path} should name a JSON Lines, CSV, xlsx or Parquet file, such as scored.csv."
            )

    from lora_rm.artifacts.locate import locate
    from lora_rm.artifacts.protection import check_file_outputs, files_read
    from lora_rm.config.data import as_sources
    from lora_rm.config.loading import load_config
    from lora_rm.data.writing import Table
    from lora_rm.scoring.rows import rows_of_prompt, rows_of_sources

    config, sources = load_config(None, settings), as_sources(data)
    reads = files_read(config, sources, models)
    check_file_outputs(outputs, reads, overwrite)
    locations = [locate(name) for name in models]
    if prompt is not None:
        rows = rows_of_prompt(prompt, response or [])
    else:
        rows = rows_of_sources(sources, config.data, locations[0].run_folder)

    from lora_rm.scoring.output import Scoring
    from lora_rm.scoring.scorer import load

    scoring = Scoring(load(models, settings=settings), options)
    if output:
        with writing_to(output):
            scoring.write(rows, output, reads)
        say(f"Wrote {counted(scoring.counts['kept'], 'row')} to {output}.", stderr)
        if as_json:
            print_json({"output": str(output), **scoring.summary()})
        return
    # Results on the same terminal show the progress themselves, unless they wait for the last row.
    results = scoring.results(rows, shows_progress=not sys.stdout.isatty() or top is not None)
    with writing_to("stdout"), closing(results):
        for row, added in results:
            if explain and sys.stdout.isatty() and not as_json:
                _show_explanations(row, worst_case)
            else:
                Table(sys.stdout).write(row.fields | added)
                sys.stdout.flush()


def _show_explanations(row: "CandidateRow", worst_case: bool) -> None:
    """The figures stand beside the shading, for a terminal or a reader without colours."""
    from lora_rm.records import text_of
    from lora_rm.scoring.explanation import strengths

    asked = " ".join(text_of(row.conversations[0].prompt[-1:]).split())
    heading = Text(printable(asked if row.where == "--prompt" else f"{row.where}: {asked}"), style="bold")
    stdout.print(heading, no_wrap=True, overflow="ellipsis")
    for score, explanation, shares in zip(
        row.scores, row.explanations, strengths(row.explanations), strict=True
    ):
        remark = " (the text was cut)" if score.truncated else ""
        stdout.print(f"Reward {score.value(worst_case):+.3f}{remark}. Each sentence adds:")
        lines = rich.table.Table.grid(padding=(0, 2))
        lines.add_column(justify="right", min_width=8)
        lines.add_column(overflow="fold")
        for sentence, share in zip(explanation, shares, strict=True):
            shade = (_RAISES if share > 0 else _LOWERS)[round(3 * abs(share))]
            text = Text.assemble((printable(sentence["text"].strip()), shade))
            lines.add_row(f"{sentence['effect']:+.3f}", text)
        stdout.print(lines)
    stdout.print()
