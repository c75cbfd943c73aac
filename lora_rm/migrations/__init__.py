"""What earlier releases stored, brought to today's form as it loads. Nothing else knows of them.

Each function here takes what was read from a file, as plain dicts and lists, and returns what this release
would have written.
"""

from typing import Any

from lora_rm.errors import InputError

FORMAT_VERSION = 8
"""Of everything that is stored. Raise it with each release that stores anything in another way."""


def stored_version(stored: Any, where: object, error: type[InputError] = InputError) -> int:
    """The format of a file's content, or 1 if it names none. A newer one than ours is refused."""
    named = str(stored.get("format_version")) if isinstance(stored, dict) else ""
    version = int(named) if named.isdecimal() else 1
    if version > FORMAT_VERSION:
        raise error(
            f"{where} has format version {version}, and this lora_rm reads up to {FORMAT_VERSION}. "
            "Upgrade lora_rm."
        )
    return version
