"""Write docs/settings.md from the schema. Run it after changing a setting."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from lora_rm.config.aliases import ALIASES, BATCH_FACTORS, UNUSED
from lora_rm.config.data import Reading, Source
from lora_rm.config.schema import Config, is_section
from lora_rm.config.section import options

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"

INTRODUCTION = """\
# Settings

<!-- Written by scripts/settings_page.py from the schema in lora_rm/config. -->

Most runs need no settings. Give them in a YAML file, or as `KEY=VALUE` arguments. Arguments override the
file, and flags override both. An unknown key is an error.

```yaml
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: [pairs.jsonl, {path: private.csv, weight: 2}]
train.learning_rate: 1e-4
```

```sh
lora-rm train run.yaml lora.rank=8 lora.targets=q_proj,v_proj 'data.columns={prompt: Question}'
```

- Keys may be nested or dotted. A later list or mapping replaces an earlier one;
  `data.columns.prompt=Question` adds one entry. `null` clears an optional key.
- A key's type decides how its value is read: `3e-5` is a number, while the revision `0123456` and the column
  `no` stay text. A file may be UTF-8 or UTF-16, up to 1 MB. A key given twice in it is an error.
- In place of the file, give a run folder or the name of a [recipe](fitting.md#recipes), such as `8gb`.
- Relative paths start at the working folder. A run's `config.yaml` holds every setting with absolute paths,
  so `lora-rm train runs/a/config.yaml --output runs/b` repeats the run. Rows and functions from Python are
  not stored in it. A new run from an earlier release's file takes today's default for each setting
  that it lacks, and for `data.empty_responses: skip` and `train.hardening: false`.
"""

ENVIRONMENT = """\
## Environment

| Variable | Meaning |
|---|---|
| `LORA_RM_DEVICE`, `LORA_RM_DTYPE` | Used for `model.device` and `model.dtype` when those are `auto`. |
| `LORA_RM_CACHE` | The folder of the [token cache](data.md#the-token-cache). By default, `~/.cache/lora_rm`. |
| `LORA_RM_DEBUG` | `1` shows tracebacks and other libraries' warnings. |

Commands exit with 0 on success, 2 for a mistake in the input, 3 if `evaluate --check` fails, and 1 otherwise.
"""  # noqa: E501


def render() -> str:
    parts = [INTRODUCTION]
    plain = {name: field for name, field in Config.model_fields.items() if not is_section(field.annotation)}
    parts.append(_table("", plain))
    for name, field in Config.model_fields.items():
        if name not in plain:
            parts += [f"## {name}\n", _table(f"{name}.", field.annotation.model_fields)]
        if name == "data":
            shared = ", ".join(f"`{key}`" for key in Reading.model_fields)
            parts += [f"### A source\n\nIt can set its own {shared}, and:\n", _table("", _own(Source))]
    return "\n".join([*parts, _aliases(), ENVIRONMENT])


def _own(section: type[BaseModel]) -> dict[str, FieldInfo]:
    return {name: field for name, field in section.model_fields.items() if name not in Reading.model_fields}


def _table(prefix: str, fields: dict[str, FieldInfo]) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in fields.items():
        if not field.description:
            raise ValueError(f"{prefix}{name} has no docstring.")
        meaning = " ".join(field.description.split()).replace("|", "\\|")
        choices = _choices(field.annotation)
        if any(f"`{choice}`" not in meaning for choice in choices):
            meaning += f" Choices: {', '.join(f'`{choice}`' for choice in choices)}."
        default = "required" if field.is_required() else _value(field.get_default(call_default_factory=True))
        lines.append(f"| `{prefix}{name}` | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def _choices(annotation: Any) -> list[str]:
    return [v for option in options(annotation) if get_origin(option) is Literal for v in get_args(option)]


def _value(value: Any) -> str:
    if value in (None, [], {}):
        return ""
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{list(value) if isinstance(value, tuple) else value}`"


def _aliases() -> str:
    names: dict[tuple[str, str], list[str]] = {}
    for name, alias in ALIASES.items():
        names.setdefault((alias.key, alias.note), []).append(f"`{name}`")
    factors = " times ".join(f"`{name}`" for name in BATCH_FACTORS)
    missing = " and ".join(map(str, BATCH_FACTORS.values()))
    lines = [
        "## Familiar names\n",
        "These names from [TRL and LLaMA-Factory](migrating.md) work in a file and as `KEY=VALUE`.\n",
        "| Name | Sets | Note |",
        "|---|---|---|",
        f"| {factors} | `train.batch_size` | they default to {missing} |",
        *(f"| {', '.join(group)} | {key and f'`{key}`'} | {note} |" for (key, note), group in names.items()),
        "\nThese are accepted with a notice and not used:\n",
        "| Name | Because |",
        "|---|---|",
        *(f"| `{name}` | {reason} |" for name, reason in UNUSED.items()),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
