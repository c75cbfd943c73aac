"""Give a backbone's tokenizer what a reward model needs: a fixed chat template and a safe pad token.

Each change is made on the tokenizer itself, so that a saved copy encodes alike in plain transformers.
"""

import logging
import re
from datetime import date
from pathlib import Path
from typing import Any

from lora_rm.config.model import ModelSettings
from lora_rm.errors import ConfigError, ModelError
from lora_rm.files import read_json
from lora_rm.records import digest
from lora_rm.text.encoding import ConversationEncoder, EncodingSettings
from lora_rm.text.markers import has_tidying, preamble_for, without_preamble
from lora_rm.text.next_turn import without_opening
from lora_rm.text.pretrained import (
    explain_loading,
    hub_options,
    is_bare_config,
    is_bidirectional,
    model_name,
    read_pretrained_config,
    sft_adapter,
)

logger = logging.getLogger(__name__)

# A newline follows the end token so that the end token can double as padding.
PLAIN_TEMPLATE = (
    "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message['role'] | capitalize + ': ' + (message['content'] or '') }}"
    "{% if message['tool_calls'] %}{{ message['tool_calls'] | tojson }}{% endif %}"
    "{{ (eos_token or '') + '\\n' if message['role'] == 'assistant' else '\\n\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:' }}{% endif %}"
)
TEMPLATE_DATE = date(2025, 1, 1)
_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# For models with no position limit of their own, such as those with ALiBi.
_DEFAULT_CONTEXT = 2048


def load_encoder(
    settings: ModelSettings, tokenizer_folder: Path | None = None, *, tidies: bool | None = None
) -> ConversationEncoder:
    """The encoder for a backbone. An adapter brings its own tokenizer, in `tokenizer_folder`.

    Training gives `tidies`. Without it, the saved template says whether the model does, and without
    `model.pooling`, whether it reads at the next turn.
    """
    stored = read_pretrained_config(settings)
    config = stored.get_text_config()
    tokenizer = _load_tokenizer(settings, tokenizer_folder)
    if settings.new_tokens:
        tokenizer.add_tokens(settings.new_tokens, special_tokens=True)
    pair, pooling = is_bidirectional(config), settings.pooling
    if not pair:
        _fill_end_token(tokenizer, config)
        source = _choose_template(tokenizer, settings)
        tokenizer.chat_template = _pin_date(without_opening(without_preamble(source)))
        if without_opening(source) != source and not settings.chat_template:
            pooling = pooling or "next_turn"
        tidies = has_tidying(source) if tidies is None else tidies
    encoder = _encoder_of(tokenizer, config, settings)
    if not pair and encoder.last_id == _pad_in_training(stored, tokenizer, tokenizer_folder):
        ending = tokenizer.convert_ids_to_tokens(encoder.last_id)
        logger.info("This reward model pads with %s, so it reads its reward before that token.", ending)
        tokenizer.chat_template = _without_ending(tokenizer.chat_template, ending)
        encoder = _encoder_of(tokenizer, config, settings)
    _choose_pad_token(tokenizer, config, last=encoder.last_id)
    tokenizer.padding_side = "right"
    if encoder.template:
        tidies = bool(tidies) and not encoder.template.wants_parts  # The preamble reads only plain text.
        encoder.settings = encoder.settings.model_copy(update={"tidies": tidies})
        preamble = preamble_for(encoder.template, encoder.markers, tidies)
        tokenizer.chat_template = preamble + tokenizer.chat_template
    if pooling == "next_turn":
        if (opening := encoder.next_turn()) is None:
            raise ConfigError(
                f"model.pooling=next_turn needs a chat template with a special token between two turns, "
                f"which {settings.name} lacks. Leave it out."
            )
        encoder.follow_with(opening)
    return encoder


def _encoder_of(tokenizer: Any, config: Any, settings: ModelSettings) -> ConversationEncoder:
    pair = is_bidirectional(config)
    encoding = EncodingSettings(
        style="pair" if pair else "chat",
        new_tokens=settings.new_tokens,
        digest=f"{digest([None if pair else tokenizer.chat_template, tokenizer.get_vocab()]):016x}",
    )
    return ConversationEncoder(tokenizer, encoding, _context_length(config, tokenizer))


def _pad_in_training(stored: Any, tokenizer: Any, folder: Path | None) -> Any:
    """The token that a stock one-label classifier skipped as it pooled. None for any other model."""
    if folder is not None and (file := folder / "adapter_config.json").exists():
        return tokenizer.pad_token_id if read_json(file).get("task_type") == "SEQ_CLS" else None
    is_classifier = any(name.endswith("ForSequenceClassification") for name in stored.architectures or ())
    # OpenRLHF, which names its head in the config, pools by the mask.
    if is_classifier and stored.num_labels == 1 and not hasattr(stored, "value_head_prefix"):
        return getattr(stored.get_text_config(), "pad_token_id", None)
    return None


def _without_ending(template: str, ending: str) -> str:
    body = template.removesuffix("\n")  # Jinja drops it, but only at a template's very end.
    return "{% set whole +%}" + body + "{%+ endset %}{{ whole.removesuffix(" + repr(ending) + ") }}"


def _load_tokenizer(settings: ModelSettings, folder: Path | None) -> Any:
    from transformers import AutoTokenizer

    if folder is None and (adapter := sft_adapter(settings.name)) and has_tokenizer(adapter):
        folder = adapter
    name = str(folder) if folder else model_name(settings)
    if is_bare_config(name):
        name = str(Path(name).parent)
        if not has_tokenizer(Path(name)):
            return byte_tokenizer()
    with explain_loading(name):
        # Where mistral-common is installed, Mistral's models would get its tokenizer, which has no template.
        tokenizer = AutoTokenizer.from_pretrained(name, mistral_format=False, **hub_options(settings))
    # Without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ModelError(f"{name} has no tokenizer files. Copy the backbone's tokenizer into it.")
    return tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "tokenizer_config.json"))


def byte_tokenizer(chat_template: str | None = None, **special: str) -> Any:
    """One token a byte, for models with random weights. Special tokens that are given come first."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokens = [*special.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special.setdefault("eos_token", "<|end|>")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template, **special)


def _fill_end_token(tokenizer: Any, config: Any) -> None:
    """Some tokenizers, Galactica's among them, hold an end token that only the config names."""
    end = getattr(config, "eos_token_id", None)
    if tokenizer.eos_token is None and isinstance(end, int) and end in tokenizer.added_tokens_decoder:
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(end)


def _choose_template(tokenizer: Any, settings: ModelSettings) -> str:
    if source := settings.chat_template:
        if Path(source).is_file():
            try:
                return Path(source).read_text(encoding="utf-8-sig")
            except UnicodeDecodeError:
                raise ConfigError(f"model.chat_template={source} is not UTF-8. Save it as that.") from None
        tokenizer = _load_tokenizer(settings.changed(name=source, revision=None), None)
        if not tokenizer.chat_template:
            raise ConfigError(f"model.chat_template={source} has no chat template. Name a chat model.")
    if tokenizer.chat_template:
        with explain_loading(source or model_name(settings)):
            # Jinja reads every line ending alike, and so does a saved copy.
            return re.sub(r"\r\n?", "\n", tokenizer.get_chat_template())
    logger.info("%s has no chat template: using a plain 'User:' / 'Assistant:' one.", settings.name)
    starts_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    return ("{{ bos_token }}" if starts_with_bos else "") + PLAIN_TEMPLATE


def _pin_date(template: str) -> str:
    """A template that prints today's date would give another reward tomorrow."""
    pinned, count = _DATE_CALL.subn(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)
    if "strftime_now(" in pinned:
        raise ModelError(
            "The chat template inserts today's date in a way that cannot be pinned, so rewards would change "
            "daily. Save a copy without strftime_now and set model.chat_template to that file."
        )
    if count:
        logger.info("The chat template inserts today's date: pinned to %s.", TEMPLATE_DATE)
    return pinned


def _choose_pad_token(tokenizer: Any, config: Any, last: int) -> None:
    """Stock classifiers pool at the last token that is not padding, so it must not end a sequence."""
    if tokenizer.pad_token_id not in (None, last):
        return
    special = {index: token.content for index, token in tokenizer.added_tokens_decoder.items()}
    preferred = [index for index, text in special.items() if "pad" in text.lower()]
    preferred += [getattr(config, "pad_token_id", None), tokenizer.unk_token_id, *special]
    usable = [special[index] for index in preferred if index in special and index != last]
    # An ordinary token is matched literally once it is the pad token; the longest is the least likely text.
    tokenizer.pad_token = usable[0] if usable else max(sorted(tokenizer.get_vocab()), key=len)


def _context_length(config: Any, tokenizer: Any) -> int:
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    limit = int(positions if positions and positions > 0 else _DEFAULT_CONTEXT)
    if not is_bidirectional(config):
        return limit
    if any(family in config.model_type for family in ("roberta", "camembert", "mpnet", "longformer")):
        # These count positions from the pad token's id.
        limit -= config.pad_token_id + 1
    return min(limit, int(tokenizer.model_max_length))
