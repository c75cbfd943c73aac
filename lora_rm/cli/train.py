"""`lora-rm train`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from lora_rm.cli.common import print_json, say, split_config
from lora_rm.cli.options import AsJson, Backbone, ConfigAndSettings, EvalData, TrainData


def command(
    arguments: ConfigAndSettings = None,
    model: Backbone = None,
    data: TrainData = None,
    eval_data: EvalData = None,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default, a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the folder's last checkpoint.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the run in the folder, once this one is complete.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a reward model on comparisons, thumbs or ratings."""
    path, settings = split_config(arguments)

    from lora_rm.training.closing import closing_lines, without_logged_warnings
    from lora_rm.training.run import train

    with nullcontext() if as_json else without_logged_warnings():
        run = train(
            path,
            model=model,
            data=data or None,
            eval_data=eval_data or None,
            output=output,
            settings=settings,
            resume=resume,
            overwrite=overwrite,
        )
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        print_json({"folder": str(run.folder), "adapter": str(run.adapter), **run.summary})
    else:
        say("\n".join(closing_lines(run.folder, run.summary)))
