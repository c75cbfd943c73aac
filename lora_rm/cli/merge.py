"""`lora-rm merge-adapters`."""

from dataclasses import asdict
from typing import Annotated

import typer

from lora_rm.cli.common import print_json, say, split_arguments
from lora_rm.cli.options import AsJson, ExportFolder, OverwriteExport
from lora_rm.display import format_bytes
from lora_rm.errors import ConfigError


def command(
    arguments: Annotated[
        list[str], typer.Argument(metavar="MODEL... [KEY=VALUE]...", help="Several adapters are averaged.")
    ],
    output: ExportFolder,
    onto: Annotated[
        str, typer.Option(metavar="quantized|original", help="Only `quantized` keeps the rewards.")
    ] = "quantized",
    dtype: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="bfloat16, float16 or float32. By default, as the rewards need."),
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="W,W", help="Each adapter's weight in the mean; equal by default.")
    ] = None,
    keep_attributes: Annotated[
        bool, typer.Option("--keep-attributes", help="Write a label for each attribute, and not their mix.")
    ] = False,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Measure the drift on these, not on the hold-out."),
    ] = None,
    no_verify: Annotated[bool, typer.Option("--no-verify", help="Write without loading any model.")] = False,
    overwrite: OverwriteExport = False,
    push_to_hub: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Upload the result. A new repository is private.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fold adapters into a standard transformers classifier, and check its rewards."""
    models, settings = split_arguments(arguments)
    try:
        shares = None if weights is None else [float(weight) for weight in weights.split(",")]
    except ValueError:
        raise ConfigError(
            f"--weights is {weights!r}. Give numbers with commas between, such as 2,1."
        ) from None

    from lora_rm.export.merge import merge_adapters

    merged = merge_adapters(
        models,
        output,
        weights=shares,
        onto=onto,
        dtype=dtype,
        keep_attributes=keep_attributes,
        data=data or None,
        verify=not no_verify,
        overwrite=overwrite,
        push_to_hub=push_to_hub,
        settings=settings,
    )
    if as_json:
        fields = {**asdict(merged), "folder": str(merged.folder)}
        if not keep_attributes:
            del fields["attribute_drift"]
        print_json(fields)
        return
    lines = [f"Wrote {merged.folder} in {merged.dtype}."]
    if (drift := merged.drift) is None:
        lines.append("Reward drift: not verified.")
    else:
        lines += [
            f"Reward drift on {drift.responses:,} responses: largest {drift.largest:.2g}, mean "
            f"{drift.mean:.2g} (limit {drift.limit:.2g}; the rewards' deviation is {drift.deviation:.2g})."
        ]
        if drift.pairs:
            lines.append(f"Flipped pairs: {drift.flipped:,} of {drift.pairs:,}.")
    for name, own in merged.attribute_drift.items():
        lines.append(f"Drift of the output for {name!r}: largest {own.largest:.2g} (limit {own.limit:.2g}).")
    lines.append(
        f"Memory for the weights: {format_bytes(merged.merged_bytes)} merged, "
        f"{format_bytes(merged.adapter_bytes)} as an adapter on its base."
    )
    say("\n".join(lines))
