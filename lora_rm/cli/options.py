"""Arguments and options that several commands take, so that they read the same in each."""

from typing import Annotated

import typer

ConfigAndSettings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml] [KEY=VALUE]...", help="A file of settings or a recipe, and single settings."
    ),
]
EvalData = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="Data to evaluate on, in place of a hold-out.")
]
Models = Annotated[
    list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="Several models form an ensemble.")
]
Normalize = Annotated[
    bool, typer.Option("--normalize", help="Subtract the stored mean and divide by the deviation.")
]
WorstCase = Annotated[
    bool, typer.Option("--worst-case", help="Give an ensemble's lowest reward instead of its mean.")
]
