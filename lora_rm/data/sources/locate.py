"""Find what a source's path stands for: files, or a data set that `datasets` loads."""

import glob
import logging
import re
from importlib.resources import files
from pathlib import Path
from typing import Any

from lora_rm.config.data import Source
from lora_rm.data.sources.split_names import ALL_SPLITS, split_name, splits_in
from lora_rm.errors import DataError, suggest

logger = logging.getLogger(__name__)

HUB_SETS: dict[str, dict[str, str]] = {
    "webgpt": {"path": "openai/webgpt_comparisons"},
    "hfsummary": {"path": "openai/summarize_from_feedback", "config": "comparisons"},
    "summarize_from_feedback": {"path": "openai/summarize_from_feedback", "config": "comparisons"},
    "gptsynthetic": {"path": "Dahoas/synthetic-instruct-gptj-pairwise"},
    "anthropic_rlhf": {"path": "Anthropic/hh-rlhf"},
    "hh_rlhf": {"path": "Anthropic/hh-rlhf"},
    "shp": {"path": "stanfordnlp/SHP"},
    "safe_rlhf": {"path": "PKU-Alignment/PKU-SafeRLHF"},
    "oasst1": {"path": "OpenAssistant/oasst1"},
    "oasst2": {"path": "OpenAssistant/oasst2"},
    "helpsteer2": {"path": "nvidia/HelpSteer2"},
    "helpsteer3": {"path": "nvidia/HelpSteer3", "config": "preference"},
    "ultrafeedback": {"path": "trl-lib/ultrafeedback_binarized"},
    "nectar": {"path": "berkeley-nest/Nectar"},
    "orca": {"path": "Intel/orca_dpo_pairs"},
    "arena": {"path": "lmarena-ai/arena-human-preference-55k"},
}
"""Short names for well-known Hub sets. A file or folder of the same name comes first."""
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|xls[xm])(\.(gz|bz2|xz))?$", re.IGNORECASE)
_NOT_DATA = ("dataset_info.json", "dataset_infos.json")


def is_dataset(source: Source) -> bool:
    """Whether `datasets` loads it: a Hub id, a short name, or a folder from `save_to_disk`."""
    path = Path(source.path).expanduser()
    if path.exists():
        return (path / "dataset_dict.json").exists() or (
            (path / "state.json").exists() and any(path.glob("*.arrow"))
        )
    is_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.path) and not _DATA_FILE.search(source.path)
    return _short_name(source) in HUB_SETS or bool(is_id and not path.parent.is_dir())


def has_named_split(source: Source) -> bool:
    """Whether `source.split` picks a part of a data set or files of a folder, and not rows by a column."""
    if source.rows is not None:
        return isinstance(source.rows, dict) and source.split in source.rows
    path = Path(source.path).expanduser()
    if is_dataset(source):
        return (path / str(source.split)).is_dir() if path.exists() else not source.data_dir
    return path.is_dir() and all(
        _split_in_name(file.relative_to(path / (source.data_dir or ""))) == split_name(source.split or "")
        for file in find_files(source)
    )


def _split_in_name(path: Path) -> str | None:
    return next(iter(splits_in(path.as_posix())), None)


def _short_name(source: Source) -> str:
    return source.path.lower().replace("-", "_")


def find_files(source: Source) -> list[Path]:
    if source.path.startswith("builtin:"):
        folder, name = Path(str(files("lora_rm"))) / "builtin", source.path.removeprefix("builtin:")
        known = sorted(file.stem for file in folder.glob("*.jsonl"))
        if name not in known:
            raise DataError(f"There is no built-in data set {name!r}. There are: {', '.join(known)}.")
        return [folder / f"{name}.jsonl"]
    if re.fullmatch(r"<.*rows.*>", source.path):
        raise DataError(f"The data {source.path} was given from Python and is not stored. Pass it again.")
    path = Path(source.path).expanduser()
    if path.is_dir():
        if not (folder := path / (source.data_dir or "")).is_dir():
            raise DataError(f"{source.path} has no folder {source.data_dir!r}. Correct data.data_dir.")
        return _folder_files(folder, source)
    if path.exists():
        return [path]
    matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))  # noqa: PTH207
    if found := [match for match in matches if match.is_file()]:
        return found
    if "://" in source.path:
        raise DataError(f"{source.path} is an address. Download the file, or give a Hub id (owner/name).")
    nearby = [str(file) for file in path.parent.iterdir()] if path.parent.is_dir() else []
    raise DataError(
        f"There is no file {source.path}.{suggest(source.path, [*nearby, *HUB_SETS])} "
        "Give a file, a folder, a glob, '-' or a Hub id (owner/name)."
    )


def _folder_files(folder: Path, source: Source) -> list[Path]:
    splits: dict[Path, str | None] = {}
    # A run that writes below the data's folder would otherwise read its own files when it is resumed.
    runs = {
        file.parent for file in folder.glob("*/**/metrics.jsonl") if file.with_name("config.yaml").exists()
    }
    for file in sorted(file for file in folder.rglob("*") if runs.isdisjoint(file.parents)):
        inner = file.relative_to(folder)
        hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in inner.parts)
        if file.is_file() and _DATA_FILE.search(file.name) and not hidden and file.name not in _NOT_DATA:
            splits[file] = _split_in_name(inner)
    if not splits:
        raise DataError(f"The folder {folder} holds no JSON Lines, JSON, CSV, TSV, Parquet or xlsx file.")
    if source.split == ALL_SPLITS:
        return list(splits)
    named = sorted({split for split in splits.values() if split})
    wanted = split_name(source.split or "")
    if wanted in named:
        return [file for file, split in splits.items() if split == wanted]
    if len(named) > 1 or (named and source.split):
        raise DataError(
            f"The folder {folder} holds the splits {', '.join(named)}. Pick one with data.split=NAME "
            "or {path: FOLDER, split: NAME}, or read them together with data.split=all."
        )
    if named not in ([], ["train"]) and None in splits.values():
        raise DataError(
            f"The folder {folder} holds the split {named[0]} beside other files. Give a file, or a glob for "
            f"those to read together; data.split={named[0]} reads that split alone."
        )
    return list(splits)


def load_dataset(source: Source) -> Any:
    import datasets

    if Path(source.path).expanduser().exists():
        return pick_split(datasets.load_from_disk(str(Path(source.path).expanduser())), source)
    known = HUB_SETS.get(_short_name(source), {})
    path, config = known.get("path", source.path), source.config or known.get("config")
    try:
        try:
            # The splits of a folder may be in a column, where `datasets` does not look for them.
            where = {"data_dir": source.data_dir} if source.data_dir else {"split": source.split}
            loaded = datasets.load_dataset(path, config, **where)
        except RuntimeError as error:
            if "scripts are no longer supported" not in str(error):
                raise
            # Older sets, WebGPT among them, come with a loading script. The Hub keeps a copy as Parquet.
            loaded = datasets.load_dataset(
                path, data_dir=source.data_dir or config, split=source.split, revision="refs/convert/parquet"
            )
    except Exception as error:  # The Hub, the network and each file format have their own.
        raise DataError(
            f"{source.path} is not a file here, and the Hub data set {path} did not load: {error} "
            "Check the name, data.config, data.data_dir and data.split, "
            "and run `hf auth login` if the set is gated."
        ) from error
    return pick_split(loaded, source)


def pick_split(loaded: Any, source: Source) -> Any:
    """Take one `Dataset` from a `DatasetDict`."""
    if not isinstance(loaded, dict):
        return loaded
    split = source.split or (next(iter(loaded)) if len(loaded) == 1 else "train")
    if list(loaded) == ["train"] and "split" in getattr(loaded["train"], "column_names", ()):
        return loaded["train"]
    if split not in loaded:
        raise DataError(f"{source.path} has no split {split!r}. Set data.split to one of {list(loaded)}.")
    if len(loaded) > 1 and not source.split:
        logger.info("%s: reading the split 'train' of %s. data.split picks another.", source.path, [*loaded])
    return loaded[split]
