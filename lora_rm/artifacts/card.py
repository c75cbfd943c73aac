"""The model card of an adapter or a merged folder."""

import hashlib
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lora_rm.artifacts.card_outputs import code, values_section
from lora_rm.artifacts.card_programs import programs_section, transformers_example
from lora_rm.artifacts.manifest import Manifest
from lora_rm.artifacts.public import LOCAL_BASE
from lora_rm.artifacts.readout import Readout
from lora_rm.display import printable
from lora_rm.figures import first_line, read_agreements
from lora_rm.files import move

logger = logging.getLogger(__name__)

CARD, NEW_CARD = "README.md", "README.new.md"
_CHECKSUM = "\n<!-- By this checksum, lora_rm keeps a card that was edited: "
_LIBRARY = """\
import lora_rm

scorer = lora_rm.load({name})
rewards = scorer.score("What is 2 + 2?", ["4", "5"])
"""
_DETAILS = 'details = scorer.details("What is 2 + 2?", ["4", "5"])  # With the values below.\n'
_DIFFERENCES = {
    "chat": "Use the chat template saved here. It keeps turn markers that a message spells as text, so a "
    "response cannot forge a turn, and it drops end tokens left after a reply. Plain transformers differs "
    "from lora_rm only on messages that this template cannot take as they are: lora_rm rewrites tool calls, "
    "bare tool schemas, other names of roles, content in parts and system messages after "
    "the first turn. It also breaks a marker that a response hides by splitting it around reasoning.",
    "pair": "Plain transformers differs from lora_rm where a text spells a special token, such as the "
    "separator: it reads that token. lora_rm reads the spelling as text, and drops it from a response's end.",
}
_TIDIES = (
    "The template also drops an answer's trailing white space and, unless it has code, straightens its "
    "quotation marks, as in training. Text that another template wrote keeps both, and gets another reward."
)


def write_card(folder: Path, manifest: Manifest, hub_id: str | None = None) -> None:
    """Write README.md, from what the stored manifest may hold."""
    text = _card(manifest.public(), hub_id)
    (folder / CARD).write_text(_with_checksum(text), encoding="utf-8")


def spare_edited_card(new: Path, old: Path) -> None:
    """Before the folder `new` replaces `old`: put its card under another name if the old one was edited."""
    if (new / CARD).exists() and (old / CARD).is_file() and is_edited(old / CARD):
        move(new / CARD, new / NEW_CARD)
        logger.info("Kept %s, which may hold your edits. The new model's card is %s.", old / CARD, NEW_CARD)


def is_edited(card: Path) -> bool:
    """A card without a checksum counts as edited."""
    text = card.read_text(encoding="utf-8", errors="replace")
    return text != _with_checksum(text.partition(_CHECKSUM)[0])


def _with_checksum(text: str) -> str:
    return f"{text}{_CHECKSUM}{hashlib.sha256(text.encode()).hexdigest()[:16]} -->\n"


def _card(manifest: Manifest, hub_id: str | None) -> str:
    from huggingface_hub import ModelCardData

    is_local = manifest.base.name == LOCAL_BASE
    base = LOCAL_BASE if is_local else code(manifest.base.name)
    metadata = ModelCardData(
        base_model=None if is_local else manifest.base.name,
        library_name="transformers" if manifest.kind == "merged" else "peft",
        pipeline_tag="text-classification",
        tags=["reward-model", "lora_rm"],
    )
    gives = "one number, and a higher one is better"
    if manifest.readout.attributes:
        gives = "a value for each attribute, and weighs those into a reward. A higher reward is better"
    verdict = manifest.info.get("verdict") or []
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"**{_as_text(first_line(verdict))}**",
        f"# Reward model on {base}",
        f"It gives a response {gives}. Compare responses to the same prompt.",
    ]
    if verdict[1:]:
        findings = (f"- **{each['level']}**: {_as_text(each['text'])}" for each in verdict[1:])
        sections += ["## Other findings", "\n".join(findings)]
    rows = (f"| {key} | {value} |" for key, value in _table_rows(manifest, base))
    sections += ["## Details", "\n".join(["| | |", "|---|---|", *rows])]
    sections += ["## Use", *_usage(manifest, hub_id), *values_section(manifest)]
    if caveats := manifest.info.get("caveats"):
        sections += ["## Limits", "\n".join(f"- {caveat}" for caveat in caveats)]
    sections += programs_section(manifest, f'"{hub_id or "."}"')
    return "\n\n".join(sections) + "\n"


def _usage(manifest: Manifest, hub_id: str | None) -> Iterator[str]:
    name = f'"{hub_id or "."}"'
    if hub_id is None:
        yield 'Run this in the folder, or put its path or its Hub id in place of `"."`.'
    if manifest.kind == "merged" and manifest.info.get("plain_transformers", True):
        yield transformers_example(manifest, name)
        yield _DIFFERENCES[manifest.encoding.style]
        if manifest.encoding.tidies:
            yield _TIDIES
        yield "With lora_rm, which computes a shared prompt once:"
    details = _DETAILS if manifest.readout != Readout() else ""
    yield f"```python\n{_LIBRARY.format(name=name)}{details}```"
    if manifest.kind == "adapter":
        yield "`lora-rm merge-adapters . --output ../merged` makes a standard transformers classifier of it."


def _as_text(finding: str) -> str:
    """A finding may name the user's attributes, which must not turn into markup."""
    markup = r"`lora-rm [a-z -]+`|([\\`*<>\[\]&~$@]|:(?=//)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_]))"
    line = printable(finding).replace("\n", " ")
    return re.sub(markup, lambda match: f"\\{match[1]}" if match[1] else match[0], line)


def _table_rows(manifest: Manifest, base: str) -> Iterator[tuple[str, str]]:
    info = manifest.info
    revision = manifest.base.revision
    yield "Base model", base + (f" at {code(revision)}" if revision else "")
    if layers := manifest.layers or (info.get("merge") or {}).get("layers"):
        yield "Blocks", f"only the lowest {layers} of the base model"
    if manifest.pooling == "next_turn":
        yield (
            "Reward read at",
            "the opening of the user's next turn, which only this folder's chat template adds",
        )
    if toolkit := info.get("imported_from"):
        yield "Imported from", toolkit
    if info.get("unfinished"):
        yield "Training", "had not finished when these weights were saved"
    if manifest.kind == "adapter":
        yield "Quantization of the base", manifest.quantization
    if merge := info.get("merge"):
        yield from _merge_rows(merge, manifest.readout)
    for split, label in (("train", "Training data"), ("eval", "Held-out data")):
        if (counts := (info.get("data") or {}).get(split)) and (
            split == "train" or not _is_cross_validated(info)
        ):
            yield label, f"{_examples(counts)} on {counts['prompts']:,} prompts"
    for part in merge["members"] if merge else [info]:
        for name, count in (part.get("data") or {}).get("judges", {}).items():
            yield "Judge", f"{count:,} of the training examples are model-labelled by {code(name)}"
    yield from _figure_rows(info, manifest.readout)
    if manifest.reward_mean is not None and manifest.reward_std is not None:
        yield "Reward mean and deviation", f"{manifest.reward_mean:.4g} and {manifest.reward_std:.4g}"


def _is_cross_validated(info: Mapping[str, Any]) -> bool:
    return bool((info.get("data") or {}).get("cross_validated"))


def _examples(counts: Mapping[str, int], adjective: str = "") -> str:
    kinds = [kind for kind in ("comparisons", "labels") if counts.get(kind)] or ["comparisons"]
    nouns = {"comparisons": "comparisons", "labels": "labelled responses"}
    return " and ".join(f"{counts[kind]:,} {adjective}{nouns[kind]}" for kind in kinds)


def _merge_rows(merge: Mapping[str, Any], readout: Readout) -> Iterator[tuple[str, str]]:
    onto = "the original weights"
    if merge["onto"] == "quantized" and merge["quantization"] != "none":
        onto = f"the dequantized {merge['quantization']} weights"
    yield "Merged", f"onto {onto}, stored as {merge['dtype']}"
    if len(merge["members"]) > 1:
        for number, member in enumerate(merge["members"], 1):
            parts = [f"weight {member['weight']:.3g}"]
            if counts := (member.get("data") or {}).get("train"):
                parts.append(_examples(counts, "training "))
            yield f"Adapter {number} of the mean", ", ".join(parts)
            for title, text in _figure_rows(member, readout):
                yield f"{title}, adapter {number} alone", text
    if (drift := merge["drift"]) is None:
        yield "Drift from the adapter", "not measured"
    else:
        flips = f"; {drift['flipped']:,} of {drift['pairs']:,} pairs flipped" if drift["pairs"] else ""
        yield "Drift from the adapter", f"at most {drift['largest']:.2g}{flips}"


def _figure_rows(info: Mapping[str, Any], readout: Readout) -> Iterator[tuple[str, str]]:
    """Each main figure, except for attributes that this model does not give."""
    stored = info.get("metrics") or {}
    found = read_agreements(stored.get("unseen", stored))  # Figures on trained prompts are not published.
    sources = {each.subject.source for each in found if each.subject.source}
    doubt = ". It may have been trained on these prompts" if info.get("has_unknown_prompts") else ""
    for each in found:
        subject = each.subject
        if each.figure.is_measured and subject.attribute in ("", *readout.attributes):
            title = f"{'Cross-validated' if _is_cross_validated(info) else 'Held-out'} {subject.metric.name}"
            if subject.attribute:
                title += f" of {code(subject.attribute)}"
            if subject.source and len(sources) > 1:
                title += f" on {subject.source}"
            yield title, each.describe() + doubt
