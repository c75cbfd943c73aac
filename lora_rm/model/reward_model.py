"""`RewardModel`, and the two ways to get one: give a backbone new adapters, or load a stored model."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from lora_rm.artifacts.adapter import (
    Adapter,
    loading_settings,
    open_adapter,
    read_adapter_tensors,
    read_peft_config,
)
from lora_rm.artifacts.locate import Location, locate, locate_trained
from lora_rm.artifacts.manifest import MANIFEST, Manifest, find_manifest
from lora_rm.artifacts.protection import check_adapter_output
from lora_rm.artifacts.readout import Readout
from lora_rm.config.keywords import with_keywords
from lora_rm.config.loading import load_config
from lora_rm.config.model import ModelSettings
from lora_rm.config.schema import Config
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError, ModelError
from lora_rm.files import Name, atomic_files
from lora_rm.model import adapters
from lora_rm.model.backbone import Backbone, load_backbone, quiet_transformers, resize_embeddings
from lora_rm.model.device import asked_dtype, device_info, pick_device
from lora_rm.model.fast_paths import switch_on_fast_paths
from lora_rm.model.foreign import reduce_embeddings, text_adapter
from lora_rm.model.loading import check_loaded, fill_parameters, keep_frozen_head_layers
from lora_rm.model.network import RewardNetwork
from lora_rm.model.saving import manifest_for, save_adapter
from lora_rm.model.sft import add_sft_layers, fill_sft_weights, in_kept_blocks, with_sft_layout
from lora_rm.text.encoding import ConversationEncoder
from lora_rm.text.pretrained import is_bare_config, sft_adapter
from lora_rm.text.tokenizer import load_encoder

logger = logging.getLogger(__name__)


class RewardModel(RewardNetwork):
    """A frozen backbone with LoRA adapters and a value head, which maps token sequences to fp32 rewards.

    Make one with `from_pretrained`, and train it like any `nn.Module`:

        model = RewardModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", {"lora.rank": 8})
        optimizer = torch.optim.AdamW(model.trained_parameters().values())
        rewards = model(input_ids, attention_mask)

    It computes in the type that the setting `model.dtype` chose: casting it afterwards raises ModelError, and
    so does `DataParallel` over several GPUs. `DistributedDataParallel` works. To score text, see `load`.
    """

    @classmethod
    def from_pretrained(
        cls, name: Name, settings: Mapping[str, Any] | None = None, **keywords: Any
    ) -> "RewardModel":
        """Load a trained model, or give a backbone new adapters and a new head.

        Args:
            name: A run, an adapter or a merged folder to load; or a backbone's folder or Hub id.
            settings: Dotted keys, as on the command line, such as {"lora.rank": 8}.
            keywords: Familiar names for settings, such as `lora_r` and `load_in_4bit`.
        """
        with showing_work():
            return _open_model(os.fspath(name), with_keywords(settings, keywords))

    def save_pretrained(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write an adapter folder for `load` and `merge_adapters`. `overwrite` replaces an earlier one."""
        check_adapter_output(Path(folder), overwrite)
        with atomic_files(Path(folder)) as scratch:  # The folder may hold other things, which stay.
            save_adapter(self, scratch)


Loaded = tuple[RewardModel, Manifest]


def unwrap(model: nn.Module) -> Any:
    """Return the transformers classifier inside a RewardModel, also under DDP, torch.compile or accelerate.

    It is not a copy: hooks and further peft adapters that are added to it change the model's rewards.
    """
    for module in model.modules():
        if isinstance(module, RewardModel):
            return module.transformer
    raise ModelError(f"There is no RewardModel inside this {type(model).__name__}.")


def _open_model(name: str, settings: Mapping[str, Any]) -> RewardModel:
    """Load a model of ours or an adapter, or start a new one."""
    config = load_config(None, settings)
    if not asked_dtype(config.model) and device_info(pick_device(config.model)).has_bfloat16:
        # The caller's own loop may not scale its loss, and small gradients would vanish in float16.
        config = config.changed({"model.dtype": "bfloat16"})
    if not is_bare_config(name) and not sft_adapter(name):
        location = locate(name, config.model.revision)
        if location.kind == "adapter" or (location.folder / MANIFEST).exists():
            model = load_models([locate_trained(name, config.model.revision)], config)[0][0]
            if (asked := config.data.attributes()) and asked != model.head.readout.attributes:
                raise ConfigError(
                    f"data.columns.attributes is fixed by training, and {name} has "
                    f"{', '.join(model.head.readout.attributes) or 'none'}. Leave it out."
                )
            return model
    return build_model(config.changed({"model.name": name}))


def build_model(config: Config, encoder: ConversationEncoder | None = None) -> RewardModel:
    """A backbone with new adapters, ready to train."""
    config = with_sft_layout(config)
    encoder = encoder or load_encoder(config.model, tidies=config.train.hardening)
    readout = Readout.equal(config.data.attributes()).with_mix(config.model.mix)
    backbone = load_backbone(config.model, len(readout.attributes) or 1, to_train=readout.attributes)
    peft_config = adapters.lora_config(backbone.classifier, backbone.architecture, config)
    if config.model.new_tokens:
        peft_config.trainable_token_indices = encoder.tokenizer.convert_tokens_to_ids(config.model.new_tokens)
    if (folder := sft_adapter(config.model.name)) is None:
        model = assemble(backbone, encoder, config, peft_config)
    else:
        tensors = add_sft_layers(folder, backbone.classifier, peft_config, len(encoder.tokenizer))
        model = assemble(backbone, encoder, config, peft_config)
        fill_sft_weights(folder, model.trained_parameters(), in_kept_blocks(tensors, backbone))
    model.head.readout = readout
    return model


def assemble(
    backbone: Backbone,
    encoder: ConversationEncoder,
    config: Config,
    peft_config: Any | None,
    *,
    for_scoring: bool = False,
) -> RewardModel:
    """Attach what `peft_config` describes, if anything, and switch on the fast paths."""
    classifier = backbone.classifier
    config = config.changed(model=backbone.settings)
    # Trained rows belong on the device with the other trained parameters; an encoder's table is small.
    trains_rows = getattr(peft_config, "trainable_token_indices", None)
    if config.model.host_embeddings and (backbone.architecture.is_bidirectional or trains_rows):
        logger.info("The embeddings stay on the device: an encoder's, or those with new tokens, cannot move.")
        config = config.changed({"model.host_embeddings": False})
    classifier.config.pad_token_id = encoder.tokenizer.pad_token_id
    _cover_new_tokens(classifier, encoder, peft_config)
    if config.model.host_embeddings:
        classifier.get_input_embeddings().to("cpu")
    else:
        classifier.get_input_embeddings().to(pick_device(config.model))
    if peft_config is not None:
        adapters.inject(classifier, peft_config, config.train.seed)
    model = RewardModel(backbone, encoder, config, peft_config)
    if config.model.pooling == "mean" and not model.head.is_linear:
        raise ConfigError(f"model.pooling=mean needs a decoder; {config.model.name} pools in its own head.")
    with quiet_transformers():
        switch_on_fast_paths(model, for_scoring=for_scoring)
    return model


def _cover_new_tokens(classifier: Any, encoder: ConversationEncoder, peft_config: Any | None) -> None:
    table = classifier.get_input_embeddings()
    name = next(name for name, module in classifier.named_modules() if module is table)
    has_rows = peft_config and (
        peft_config.trainable_token_indices or name in (peft_config.modules_to_save or ())
    )
    if has_rows and len(encoder.tokenizer) > table.num_embeddings:
        resize_embeddings(classifier, len(encoder.tokenizer))


def load_model(folder: str | Path, settings: ModelSettings) -> Loaded:
    return load_models([locate(folder)], Config(model=settings))[0]


def load_models(locations: Sequence[Location], config: Config) -> list[Loaded]:
    """Adapters of one base share one copy of its weights."""
    backbones: dict[str, Backbone] = {}
    loaded = []
    for location in locations:
        adapter = open_adapter(location.folder, config.model) if location.kind == "adapter" else None
        stored = adapter.manifest if adapter else find_manifest(location.folder)
        # Before any weight is read, so that a wrong mix fails at once.
        manifest = stored and stored.with_mix(config.model.mix, location.name)
        if stored is None and config.model.mix:
            raise ConfigError(f"model.mix weighs attributes, and {location.name} has none. Leave it out.")
        if adapter:
            model = _load_adapter(adapter, config, backbones)
        else:
            model = _load_whole(location.name, stored, config)
        if stored is None or manifest is None:
            manifest = manifest_for(model, head_origin=None)
        else:
            model.head_origin = stored.head_origin or model.head_origin
            model.offset, model.head.readout = stored.offset, stored.readout
            check_loaded(model, stored, location)
            model.head.readout = manifest.readout
        loaded.append((model, manifest))
    return loaded


def _outputs(manifest: Manifest | None) -> int:
    return len(manifest.readout.coefficients()) if manifest else 1


def _load_whole(name: str, manifest: Manifest | None, config: Config) -> RewardModel:
    settings = loading_settings(config.model.changed(name=name), manifest, quantization="none")
    backbone = load_backbone(settings, _outputs(manifest))
    if manifest is None and hasattr(backbone.classifier.config, "value_head_prefix"):
        raise ModelError(f"{name} is in OpenRLHF's layout. Convert it with `lora-rm import`.")
    if not backbone.has_head and manifest and manifest.readout.attributes:
        raise ModelError(
            f"The head of {name} does not have the {_outputs(manifest)} outputs that its {MANIFEST} names. "
            "Restore the folder, or merge again."
        )
    if not backbone.has_head:
        raise ModelError(
            f"{name} has no one-label value head, so it is not a reward model. Train one with `lora-rm train "
            f"--model {name}`; if another toolkit gave it a head of its own, run `lora-rm import`."
        )
    return assemble(backbone, load_encoder(settings), config, None, for_scoring=True)


def _load_adapter(adapter: Adapter, config: Config, backbones: dict[str, Backbone]) -> RewardModel:
    folder, manifest, settings = adapter.folder, adapter.manifest, adapter.settings
    peft_config, tensors = read_peft_config(folder), read_adapter_tensors(folder)
    outputs = _outputs(manifest)
    experts = settings.quantization != "none" and settings.quantize_experts
    stored_as = settings.quantization, settings.double_quantization, experts
    key = repr([outputs, settings.name, settings.revision, settings.layers, stored_as])
    if key not in backbones:
        with adapter.reading_base():
            backbones[key] = load_backbone(settings, outputs)
    backbone = backbones[key].twin(settings)
    adapter.check_base(backbone.source)
    encoder = adapter.load_encoder()
    # Another program's adapter. So may be the mean that a merge is checked against, which has no probes.
    if manifest is None or manifest.probes is None:
        peft_config, tensors = text_adapter(peft_config, tensors)
        reduce_embeddings(backbone.classifier, peft_config, tensors, len(encoder.tokenizer))
    model = assemble(backbone, encoder, config, peft_config, for_scoring=True)
    if manifest is None:
        keep_frozen_head_layers(model, backbone.stored_head_names, tensors)
    fill_parameters(model, tensors, folder)
    return model
