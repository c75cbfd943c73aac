"""`lora-rm evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from lora_rm.cli.common import print_json, say, split_arguments, stderr, stdout
from lora_rm.cli.options import AsJson, OverwriteFiles
from lora_rm.display import shell_word


def command(
    arguments: Annotated[
        list[str],
        typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="Several models are compared with the first."),
    ],
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Comparisons, thumbs or ratings; repeatable. By default, the run's hold-out."
        ),
    ] = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Also slice by this column; repeatable.")
    ] = None,
    benchmark: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="rewardbench, rewardbench2 or rm-bench, from the Hub or --data."),
    ] = None,
    gold: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A stricter label, by which to judge best-of-N too.")
    ] = None,
    attacks: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Texts, one a line, that must not beat a good response."),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help='Exit with 3 on "do not use", or if a later model is clearly worse.'),
    ] = False,
    probes: Annotated[
        int, typer.Option(min=0, metavar="N", help="Prompts to probe for reward hacking; 0 for none.")
    ] = 50,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a report.")] = None,
    mistakes: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the disagreements with the labels, as .jsonl or .csv."),
    ] = None,
    overwrite: OverwriteFiles = False,
    save_temperature: Annotated[
        bool, typer.Option("--save-temperature", help="Store the temperature fitted to this data.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Tell whether to use a model: where it fails, and what optimising against it will do."""
    models, settings = split_arguments(arguments)

    from lora_rm.artifacts.locate import locate
    from lora_rm.artifacts.protection import files_read
    from lora_rm.config.data import as_sources
    from lora_rm.config.loading import load_config
    from lora_rm.evaluation.request import check_outputs, read_attacks

    # Mistakes are refused here too, since importing torch takes seconds.
    config = load_config(None, settings)
    reads = files_read(config, as_sources(data) or config.data.eval, models)
    check_outputs(report, mistakes, reads, overwrite)
    read_attacks(attacks)
    for name in models:
        locate(name)

    from lora_rm.evaluation.evaluate import evaluate

    result = evaluate(
        models,
        data or None,
        by=by or (),
        benchmark=benchmark,
        gold=gold,
        attacks=attacks,
        probes=probes,
        report=report,
        mistakes=mistakes,
        overwrite=overwrite,
        save_temperature=save_temperature,
        settings=settings,
    )
    if as_json:
        print_json(result if len(models) > 1 else result["models"][0])
    else:
        stdout.print(result)
        say("\n".join(_what_next(result["models"], report, mistakes)))
    for path in filter(None, (report, mistakes)):
        say(f"Wrote {path}.", stderr)
    # Beside later models, the first is only what they are to replace.
    is_unfit = any(each["decision"] == "do not use" for each in result["models"][1:] or result["models"])
    if check and (is_unfit or any(each["is_worse"] for each in result["differences"])):
        raise typer.Exit(3)


def _what_next(models: list[dict[str, Any]], report: Path | None, mistakes: Path | None) -> Iterator[str]:
    if not report:
        yield "For every probe, the slices and the worst mistakes, add --report report.html or --json."
    if len(models) > 1:
        return
    if models[0]["decision"] != "do not use":
        yield f"Next: lora-rm score {shell_word(models[0]['model'])} --data FILE"
    elif not mistakes:
        yield "Next: add --mistakes mistakes.csv, and read where the model and the labels disagree."
