"""What the commands share: their `KEY=VALUE` arguments and the two consoles."""

import json
import os
import re
import sys
from typing import Any

from rich.console import Console

from lora_rm.display import counted as counted
from lora_rm.display import printable
from lora_rm.display import stderr as stderr
from lora_rm.errors import ConfigError
from lora_rm.files import writing_to

# Markup is off so that users' text stays text; style with rich.text.Text.
stdout = Console(markup=False, highlight=False, emoji=False)


def say(text: str, console: Console = stdout) -> None:
    """Print text that may come from users, without wrapping it."""
    console.print(printable(text), soft_wrap=True)


def split_arguments(arguments: list[str] | None) -> tuple[list[str], dict[str, Any]]:
    """Separate positional arguments from `KEY=VALUE` settings. An existing path is never a setting."""
    from lora_rm.config.loading import parse_assignments

    positional: list[str] = []
    assignments: list[str] = []
    for argument in arguments or []:
        is_setting = re.match(r"[A-Za-z_][\w.-]*=", argument) and not os.path.lexists(argument)
        (assignments if is_setting else positional).append(argument)
    return positional, parse_assignments(assignments)


def split_models(arguments: list[str], example: str) -> tuple[list[str], dict[str, Any]]:
    """The same, where the positional arguments are one or more models."""
    models, settings = split_arguments(arguments)
    if not models:
        raise ConfigError(f"No model is named. Try: lora-rm {example}")
    return models, settings


def split_config(arguments: list[str] | None) -> tuple[str | None, dict[str, Any]]:
    """The same, where the only positional argument is a file of settings or a recipe."""
    files, settings = split_arguments(arguments)
    if len(files) > 1:
        raise ConfigError(
            f"Expected at most one file of settings, got {', '.join(files)}. "
            "Give each data file its own --data, and write settings as KEY=VALUE."
        )
    return (files[0] if files else None), settings


def print_json(value: Any) -> None:
    with writing_to("stdout"):
        sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")
