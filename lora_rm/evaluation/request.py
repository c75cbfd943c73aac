"""The files that `evaluate` is given. It imports nothing heavy, so a mistake is refused at once."""

from collections.abc import Sequence
from pathlib import Path

from lora_rm.artifacts.protection import check_file_outputs
from lora_rm.data.writing import SUFFIXES
from lora_rm.errors import ConfigError
from lora_rm.files import Name


def read_attacks(path: Name | None) -> list[str]:
    """The user's own texts that must not beat a good response, one a line."""
    if not path:
        return []
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read the attacks in {path}: {error}. Give a UTF-8 text file.") from None
    if not any(map(str.strip, lines)):
        raise ConfigError(f"{path} holds no attacks. Write one text a line.")
    return [line for line in lines if line.strip()]


def check_outputs(report: Name | None, mistakes: Name | None, reads: Sequence[Path], overwrite: bool) -> None:
    for name, path, suffixes in (("report", report, (".html", ".htm")), ("mistakes", mistakes, SUFFIXES)):
        if path and Path(path).suffix.lower() not in suffixes:
            raise ConfigError(f"The {name} file {path} must be a file that ends in {' or '.join(suffixes)}.")
    check_file_outputs({"--report": report, "--mistakes": mistakes}, reads, overwrite)
