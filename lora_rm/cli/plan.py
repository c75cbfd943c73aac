"""`lora-rm plan`: what a run needs, and whether it fits, without loading any weights."""

import shlex
from typing import Annotated, Any

import typer

from lora_rm.cli.common import counted, print_json, say, split_config
from lora_rm.cli.options import AsJson, Backbone, ConfigAndSettings, EvalData, TrainData
from lora_rm.display import format_bytes, shell_word


def command(
    arguments: ConfigAndSettings = None,
    model: Backbone = None,
    data: TrainData = None,
    eval_data: EvalData = None,
    card: Annotated[
        str | None, typer.Option(metavar="NAME", help='Plan for this card, such as "RTX 3060", 4090 or T4.')
    ] = None,
    cards: Annotated[int, typer.Option(metavar="N", help="Plan for this many cards, under torchrun.")] = 1,
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Plan for a card of this size, such as 12GB.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the memory and the time that a run needs. With no model, recommend one for your card and data."""
    path, settings = split_config(arguments)

    from lora_rm.diagnostics.plan import plan

    machine: dict[str, Any] = {"card": card, "cards": cards, "memory": memory}
    result = plan(path, model=model, data=data, eval_data=eval_data, settings=settings, **machine)
    if as_json:
        print_json(result)
        return
    lines = _backbone_lines(result) if "backbones" in result else _lines(result)
    if "steps" in result and result.get("fits", True):
        flags = {"--model": [model or result.get("recommended")], "--data": data, "--eval-data": eval_data}
        # torch for Windows has no NCCL, through which cards exchange their gradients.
        heading = "To train it:" if cards == 1 else "To train it, on Linux or under WSL:"
        lines += ["", heading, f"  {_train_command(arguments or [], flags, cards)}"]
    say("\n".join(lines))


def _train_command(arguments: list[str], flags: dict[str, Any], cards: int) -> str:
    words = ["lora-rm"] if cards == 1 else ["torchrun", "--nproc-per-node", str(cards), "-m", "lora_rm"]
    words += ["train", *arguments]
    for flag, values in flags.items():
        for value in filter(None, values or ()):
            words += [flag, value]
    return " ".join(map(shell_word if cards == 1 else shlex.quote, words))


def _lines(result: dict[str, Any]) -> list[str]:
    rows = {**result["parts"], "estimated peak": result["peak_bytes"], "available": result["available_bytes"]}
    if result["host_bytes"]:
        rows["host memory"] = result["host_bytes"]
        if result["available_host_bytes"] is not None:
            rows["host available"] = result["available_host_bytes"]
    lines = [
        f"{result['model']} on {result['card'] or result['device']} in {result['dtype']}, "
        f"sequences of up to {result['longest']:,} tokens"
        + (f", for each of {result['cards']} processes" if result["cards"] > 1 else ""),
        "",
        *(f"  {name:16}{format_bytes(size):>12}" for name, size in rows.items()),
        "",
        "It fits, with these settings:" if result["fits"] else "It does not fit, even with these settings:",
        *(f"  {key}={str(value).lower()}" for key, value in result["settings"].items()),
    ]
    if result["advice"]:
        lines += ["", "What to change:", *(f"  {line}" for line in result["advice"])]
    if "steps" in result:
        stages = {name.replace("_", " "): seconds for name, seconds in result["stages"].items() if seconds}
        lines += [
            "",
            f"It {_recipe(result)}.",
            f"The run takes roughly {_duration(result['seconds'])} on {_device(result)}, without downloads:",
            *(f"  {name:16}{_duration(seconds):>12}" for name, seconds in stages.items()),
        ]
    return lines


def _backbone_lines(result: dict[str, Any]) -> list[str]:
    has_data, width = "steps" in result, max(len(each["model"]) for each in result["backbones"])
    lines = [
        f"Backbones that fit in {format_bytes(result['available_bytes'])} on "
        f"{result['card'] or result['device']}, with sequences of up to {result['longest']:,} tokens. "
        "All figures are estimates.",
        "",
        f"  {'':{width}}  {'starts from':16}{'weights':>11}" + (f"{'time':>13}" if has_data else ""),
    ]
    for each in result["backbones"]:
        kind = "a reward model" if each["is_reward_model"] else "a language model"
        line = f"  {each['model']:{width}}  {kind:16}{format_bytes(each['weight_bytes']):>11}"
        if has_data:
            line += f"{_duration(each['seconds']):>13}"
        lines.append(f"{line}  recommended" if each["model"] == result["recommended"] else line)
    if not has_data:
        return [*lines, "", "Add --data FILE for their times, a recommendation, and the command to train it."]
    times = f"Times are for the whole run on {_device(result)}, without downloads."
    lines += ["", f"The recommended run {_recipe(result)}."]
    if result["cross_validated"] and any(each["steps"] for each in result["backbones"]):
        lines.append("A reward model or an encoder would take steps instead, and not cross-validate.")
    return [*lines, times]


def _recipe(result: dict[str, Any]) -> str:
    examples = counted(result["comparisons"], "example" if result["labels"] else "comparison")
    if result["cross_validated"]:
        return f"trains only the head, on all {examples}, and cross-validates it"
    held_out = f"{result['held_out']:,} more" if result["held_out"] else "none"
    if not result["steps"]:
        return f"takes no steps on its {examples}, and holds out {held_out}"
    steps = f"{counted(result['steps'], 'step')} ({result['tokens']:,} tokens)"
    return f"trains on {examples} for {steps}, and holds out {held_out}"


def _device(result: dict[str, Any]) -> str:
    name = result["card"] or ("this CPU" if result["device"] == "cpu" else "this card")
    count = f"{result['cards']} x " if result["cards"] > 1 else "one " if result["card"] else ""
    return f"{count}{name} ({result['matmul_flops'] / 1e12:.3g} TFLOP/s)"


def _duration(seconds: float) -> str:
    if seconds >= 5400:
        return f"{seconds / 3600:,.1f} hours"
    return f"{seconds / 60:.0f} minutes" if seconds >= 90 else f"{max(seconds, 1):.0f} s"
