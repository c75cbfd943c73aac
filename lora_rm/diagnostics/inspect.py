"""`inspect`: open the source, the tokenizer and the export. inspection.py does the counting."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from lora_rm.artifacts.locate import locate
from lora_rm.artifacts.manifest import MANIFEST
from lora_rm.artifacts.protection import check_file_outputs, files_read
from lora_rm.config.loading import load_config
from lora_rm.config.schema import Config
from lora_rm.data.run_columns import with_criteria, with_run_columns
from lora_rm.diagnostics.inspection import Inspection, inspect_source
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError
from lora_rm.files import Name, atomic_file, writing_to
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.pretrained import is_bare_config
from lora_rm.text.tokenizer import load_encoder


@showing_work()
def inspect(
    data: Any,
    *,
    model: Name | None = None,
    show: int | None = None,
    eval_data: Any = None,
    export: Name | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Show how a source is read, and what is in it. Return what `lora-rm inspect --json` prints.

    `data` is a path, a frame, a `Dataset` or a list of dicts. With `model`, a backbone or a run, lengths
    are in its tokens. `show` is how many examples to return, and `export` a JSON Lines file to write.
    """
    name = os.fspath(export) if export else None
    found = inspect_data(data, model, show, eval_data, name, overwrite, settings)
    found.report.log(found.name)
    return found.to_json()


def inspect_data(
    data: Any,
    model: Name | None,
    show: int | None,
    eval_data: Any,
    export: str | None,
    overwrite: bool,
    settings: Mapping[str, Any] | None,
) -> Inspection:
    named = {"data.train": data, "data.eval": eval_data, "model.name": model}
    config = load_config(None, settings, {key: value for key, value in named.items() if value is not None})
    if (count := len(config.data.train)) != 1:
        raise ConfigError(f"inspect takes one source with some rows, and got {count}.")
    # Beside an adapter, the setting names its base.
    base = (settings or {}).get("model.name") if model else None
    reads = files_read(config, [*config.data.train, *config.data.eval], [base] if base else [])
    exporting = _open_export(export, reads, overwrite)
    encoder, config = None, config.changed(data=with_criteria(config.data))
    if config.model.name:
        encoder, config = _open_model(config.model.name, base, config)
    with exporting as file, writing_to("stdout") if export == "-" else nullcontext():
        found = inspect_source(
            config, encoder, show=3 if show is None else show, tokens=bool(show), export=file
        )
    found.name = config.data.train[0].name
    return found


def _open_model(name: str, base: str | None, config: Config) -> tuple[ConversationEncoder, Config]:
    """A backbone's encoder, or that of a trained adapter with its pooling and its run's column mapping."""
    location = None if is_bare_config(name) else locate(name, config.model.revision)
    if location is None or location.kind != "adapter":
        is_merged = location is not None and (location.folder / MANIFEST).exists()
        return load_encoder(config.model, tidies=None if is_merged else config.train.hardening), config

    from lora_rm.artifacts.adapter import open_adapter  # It loads torch, which inspect rarely needs.

    adapter = open_adapter(location.folder, config.model.changed(name=base))
    runs = [location.run_folder] if location.run_folder else []
    sources = {
        split: [with_run_columns(config.data.resolve(source), runs) for source in getattr(config.data, split)]
        for split in ("train", "eval")
    }
    data = config.data.changed(sources)
    return adapter.load_encoder(), config.changed(model=adapter.settings, data=data)


def _open_export(
    name: str | None, reads: list[Path], overwrite: bool
) -> AbstractContextManager[TextIO | None]:
    if name is None or name == "-":
        return nullcontext(sys.stdout if name else None)
    path = Path(name).expanduser()
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".xlsx", ".gz"):
        raise ConfigError(f"--export writes plain JSON Lines, so {name} would mislead. Name a .jsonl file.")
    check_file_outputs({"--export": path}, reads, overwrite)
    return atomic_file(path)
