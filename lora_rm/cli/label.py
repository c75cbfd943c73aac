"""`lora-rm label`."""

from pathlib import Path
from typing import Annotated

import typer

from lora_rm.cli.common import print_json, split_arguments
from lora_rm.cli.options import AsJson, OverwriteFiles


def command(
    arguments: Annotated[list[str], typer.Argument(metavar="DATA [KEY=VALUE]...", help="The rows to label.")],
    judge: Annotated[
        str, typer.Option(metavar="URL", help="An OpenAI-compatible endpoint. Its key is LORA_RM_JUDGE_KEY.")
    ],
    judge_model: Annotated[str, typer.Option(metavar="NAME", help="The model, as the endpoint names it.")],
    guideline: Annotated[Path, typer.Option(metavar="FILE", help="What makes a response good, as text.")],
    output: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Write .jsonl, .csv, .xlsx or .parquet. If stopped, the same command continues.",
        ),
    ],
    limit: Annotated[int | None, typer.Option(metavar="ROWS", help="Try only the first rows.")] = None,
    parallel: Annotated[int, typer.Option(metavar="CALLS", help="How many calls run side by side.")] = 8,
    ask_again: Annotated[
        bool, typer.Option("--ask-again", help="Repeat the calls that were cut off, refused or unreadable.")
    ] = False,
    overwrite: OverwriteFiles = False,
    as_json: AsJson = False,
) -> None:
    """Have a large model label responses by your guideline."""
    data, settings = split_arguments(arguments)

    from lora_rm.labelling.label import label

    summary = label(
        data,
        judge=judge,
        judge_model=judge_model,
        guideline=guideline,
        output=output,
        limit=limit,
        parallel=parallel,
        ask_again=ask_again,
        overwrite=overwrite,
        settings=settings,
    )
    if as_json:
        print_json(summary)
