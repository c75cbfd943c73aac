"""Turn another toolkit's reward model into an adapter folder or a merged folder."""

import logging
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_rm.artifacts.adapter import PEFT_PREFIX, open_adapter, read_peft_config, write_adapter
from lora_rm.artifacts.card import spare_edited_card, write_card
from lora_rm.artifacts.manifest import BaseInfo, Manifest, write_manifest
from lora_rm.artifacts.protection import check_export_output, files_read
from lora_rm.artifacts.public import LOCAL_BASE
from lora_rm.artifacts.weights import fingerprint, stored_dtype
from lora_rm.config.loading import load_config
from lora_rm.config.model import ModelSettings
from lora_rm.config.schema import Config
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError, ModelError
from lora_rm.export.base import Base
from lora_rm.export.toolkits import (
    ToolkitCheckpoint,
    read_checkpoint,
    with_system_message,
    with_toolkit_ending,
)
from lora_rm.export.writing import plain_caveats, stored_bytes, write_classifier
from lora_rm.files import Name, atomic_folder, read_json
from lora_rm.model.architecture import inspect_architecture, read_config, skeleton
from lora_rm.model.device import free_memory, pick_device, pick_dtype
from lora_rm.model.foreign import LM_HEAD, text_adapter
from lora_rm.model.reward_model import load_model
from lora_rm.model.saving import PROBE_CONVERSATIONS, measure_probes, save_adapter
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.next_turn import as_plain_text
from lora_rm.text.tokenizer import has_tokenizer, load_encoder

logger = logging.getLogger(__name__)

# Buffers that older versions of transformers stored, and the parts of a model that read no text.
_NOT_NEEDED = re.compile(
    r"(inv_freq|position_ids|masked_bias|att(n|ention)\.bias)$|vision|visual|audio|multi_modal|^mtp\."
)
_CHECK_SYSTEM_MESSAGE = (
    "LLaMA-Factory trains with a system message of its own and does not save it; even a full stop changes "
    "the rewards. Compare the conversation above with `chosen_inputs` in the training log, or with the "
    "`default_system` of your `template` in llamafactory/data/template.py. If they differ, write "
    '{"system_message": "TEXT"} to system.json, and import again with --overwrite '
    "model.chat_template=system.json."
)


@showing_work()
def import_model(
    folder: Name,
    output: Name,
    *,
    model: Name | None = None,
    overwrite: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Convert a reward model from LLaMA-Factory, ColossalChat or OpenRLHF, and write it to `output`.

    `model` names the base, if it has moved or is not recorded. Returns what `lora-rm import --json` prints.
    """
    given = load_config(None, settings, {"model.name": model} if model else None).model
    if given.layers or given.pooling not in (None, "last"):
        raise ConfigError(
            "An imported model reads where it was trained to. Leave model.layers and model.pooling out."
        )
    output = Path(output).expanduser()
    manifest = _import(Path(folder).expanduser(), output, given, overwrite)
    return {
        "folder": str(output),
        "kind": manifest.kind,
        "imported_from": manifest.info["imported_from"],
        "warnings": manifest.info.get("caveats", []),
    }


def _import(source: Path, output: Path, given: ModelSettings, overwrite: bool) -> Manifest:
    """An adapter stays an adapter; a whole model becomes a standard classifier in its own type."""
    checkpoint = read_checkpoint(source)
    inputs = [checkpoint.folder if source.is_dir() else source]
    base = given.name or (
        checkpoint.is_adapter and read_peft_config(checkpoint.folder).base_model_name_or_path
    )
    if base and Path(base).exists():
        inputs.append(Path(base))
    check_export_output(output, inputs + files_read(Config(model=given), models=[source]), overwrite)
    fields = {
        "offset": checkpoint.bias,
        "reward_mean": checkpoint.mean,
        "reward_std": checkpoint.deviation,
        "head_origin": None,
        "info": {"imported_from": checkpoint.toolkit},
    }
    with atomic_folder(output) as folder:
        convert = _import_adapter if checkpoint.is_adapter else _import_whole
        manifest = convert(checkpoint, folder, given, fields)
        write_card(folder, manifest)
        spare_edited_card(folder, output)
    for caveat in manifest.info.get("caveats", ()):
        logger.warning("%s", caveat)
    return manifest


def _import_adapter(
    checkpoint: ToolkitCheckpoint, folder: Path, given: ModelSettings, fields: dict[str, Any]
) -> Manifest:
    """Rewrite it as a sequence-classification adapter, which the strict loader then checks."""
    adapter = open_adapter(checkpoint.folder, given)
    settings = adapter.settings
    with adapter.reading_base("give --model"):
        classifier = skeleton(read_config(settings), settings)
    head = _head_name(classifier, checkpoint, settings)
    encoder = _encoder(checkpoint, settings, settings)
    config, kept = text_adapter(read_peft_config(checkpoint.folder), checkpoint.tensors)
    tensors = {key: part.read() for key, part in kept.items()}
    tensors[f"{PEFT_PREFIX}{head}.weight"] = checkpoint.head.read()
    config.task_type, config.modules_to_save = "SEQ_CLS", [head, *config.modules_to_save]
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        write_adapter(Path(scratch), config, tensors, encoder.tokenizer)
        try:
            model, _ = load_model(scratch, settings.changed(chat_template=None))
        except ModelError as error:
            raise ModelError(str(error).replace(scratch, str(checkpoint.folder))) from error
    return save_adapter(model, folder, **fields)


def _import_whole(
    checkpoint: ToolkitCheckpoint, folder: Path, given: ModelSettings, fields: dict[str, Any]
) -> Manifest:
    own = given.changed(name=str(checkpoint.folder), revision=None)
    has_config = (checkpoint.folder / "config.json").is_file()
    if not given.name and not (has_config and has_tokenizer(checkpoint.folder)):
        raise ConfigError(
            f"{checkpoint.folder} holds a {checkpoint.toolkit} model without its config or tokenizer. "
            "Name the model that it was trained from with --model NAME."
        )
    settings = (own if has_config else given).changed(quantization="none")
    head = _head_name(skeleton(read_config(settings), settings), checkpoint, settings)
    files = sorted({part.path for part in checkpoint.tensors.values()})
    dtype = stored_dtype(checkpoint.tensors)
    base = Base(settings, {**checkpoint.tensors, f"{head}.weight": checkpoint.head})
    if left := [key for key in base.weights.unused if not (LM_HEAD.match(key) or _NOT_NEEDED.search(key))]:
        fix = "Check that --model is the model that it was trained from."
        if any("lora_" in key for key in left):
            fix = "Its LoRA factors are not merged, and their scale is not stored. Merge them first."
        raise ModelError(
            f"{checkpoint.folder} has {len(left)} weights that {settings.name} has no place for, such as "
            f"{left[0]}. {fix}"
        )
    encoder = _encoder(checkpoint, settings, given if given.name else own)
    write_classifier(folder, base, [], encoder, dtype)

    usable, caveats = plain_caveats(base, "last", checkpoint.bias)
    fields["info"] |= {"plain_transformers": usable, "caveats": caveats}
    device = pick_device(given)
    if stored_bytes(base, pick_dtype(given, device)) < (given.memory or free_memory(device) * 0.8):
        loading = {"name": None, "revision": None, "quantization": "none", "chat_template": None}
        fields["probes"] = measure_probes(load_model(folder, given.changed(loading))[0])
    else:
        logger.warning("The result is too large to load on %s, so it has no reference rewards.", device)
    name = given.name if given.name and not Path(given.name).exists() else LOCAL_BASE
    source = BaseInfo(name=name, fingerprint=fingerprint(files))
    manifest = Manifest(kind="merged", base=source, quantization="none", encoding=encoder.settings, **fields)
    write_manifest(folder, manifest)
    return manifest


def _head_name(classifier: Any, checkpoint: ToolkitCheckpoint, settings: ModelSettings) -> str:
    architecture = inspect_architecture(classifier)
    if architecture.is_bidirectional or len(architecture.head_names) != 1:
        raise ModelError(
            f"{settings.name} ({classifier.config.model_type}) has no classifier that reads the last "
            f"token with one linear layer, as {checkpoint.toolkit} does. Only decoders can be imported."
        )
    width = classifier.get_submodule(architecture.head_names[0]).in_features
    if checkpoint.head.shape[1] != width:
        raise ModelError(
            f"The head in {checkpoint.folder} reads {checkpoint.head.shape[1]} values, and {settings.name} "
            f"gives {width}. Name the model that it was trained from with --model."
        )
    return architecture.head_names[0]


def _encoder(
    checkpoint: ToolkitCheckpoint, settings: ModelSettings, tokenizer_source: ModelSettings
) -> ConversationEncoder:
    """The toolkit's way to end a text goes into the chat template, so that every program then follows it."""
    tokenizer_folder = checkpoint.folder if has_tokenizer(checkpoint.folder) else None
    if tokenizer_folder is None:
        settings = tokenizer_source
    chosen = settings.chat_template
    conversation: dict[str, Any] = {}
    if chosen and chosen.endswith(".json"):
        conversation = read_json(Path(chosen))
        if not isinstance(conversation, dict) or not any(
            isinstance(conversation.get(key), str) for key in ("chat_template", "system_message")
        ):
            raise ConfigError(
                f"{chosen} has no chat_template or system_message. Give ColossalChat's conversation "
                'template file, or write {"system_message": "TEXT"}.'
            )
        chosen = None
    encoder = load_encoder(settings.changed(chat_template=chosen), tokenizer_folder)
    tokenizer = encoder.tokenizer
    # To the toolkit, an opening that a template of ours adds was text like any other.
    template = as_plain_text(conversation.get("chat_template") or tokenizer.chat_template)
    if chosen is None and tokenizer.eos_token:
        end_of_assistant = conversation.get("end_of_assistant") or tokenizer.eos_token
        template = with_toolkit_ending(template, checkpoint.toolkit, end_of_assistant)
    template = with_system_message(template, conversation.get("system_message"))
    if template != tokenizer.chat_template:
        with tempfile.TemporaryDirectory() as scratch:
            (file := Path(scratch) / "template.jinja").write_text(template, encoding="utf-8")
            encoder = load_encoder(settings.changed(chat_template=str(file)), tokenizer_folder)
    logger.info(
        "A conversation is read as %r. If training wrote it otherwise, set model.chat_template.",
        encoder.render(PROBE_CONVERSATIONS[0]),
    )
    if checkpoint.toolkit == "LLaMA-Factory" and not settings.chat_template:
        logger.warning("%s", _CHECK_SYSTEM_MESSAGE)
    return encoder
