"""Load a backbone as a classifier: quantized blocks, no LM head, and an fp32 value head."""

import copy
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from lora_rm.artifacts.manifest import BaseInfo
from lora_rm.artifacts.weights import base_info, list_tensors, weight_files
from lora_rm.config.model import ModelSettings
from lora_rm.errors import ModelError
from lora_rm.model.architecture import Architecture, inspect_architecture, output_layer, read_config, skeleton
from lora_rm.model.device import current, is_out_of_memory, pick_device, pick_dtype, return_freed_memory
from lora_rm.model.filling import Checkpoint, RandomWeights, fill
from lora_rm.model.head import Head
from lora_rm.model.placement import with_placement
from lora_rm.model.quantization import as_stored
from lora_rm.model.stored_head import convert_head
from lora_rm.model.stored_weights import Weights
from lora_rm.model.streaming import move
from lora_rm.records import digest
from lora_rm.text.pretrained import is_bare_config, model_name, read_pretrained_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backbone:
    classifier: Any
    architecture: Architecture
    source: BaseInfo
    settings: ModelSettings
    """As given, but with what waits in host memory, and the quantization of a checkpoint that came so.
    `layers` is a count if blocks were left out, and otherwise None."""
    dtype: torch.dtype
    stored_head_names: frozenset[str]
    """The head's parameters that came from the checkpoint."""

    @property
    def has_head(self) -> bool:
        return self.stored_head_names == set(Head(self.classifier, self.architecture).parameters())

    def twin(self, settings: ModelSettings) -> Self:
        """A second set of modules over the same weights, for another adapter."""
        shared: dict[int, Any] = {id(tensor): tensor for tensor in self.classifier.buffers()}
        for name, parameter in self.classifier.named_parameters():
            # Vectors are copied: an adapter may bring its own biases.
            if not self.architecture.in_head(name) and parameter.dim() > 1:
                shared[id(parameter)] = parameter
                if (state := getattr(parameter, "quant_state", None)) is not None:
                    shared[id(state)] = state
        keys = ("layers", "quantization", "double_quantization", "host_blocks", "host_embeddings")
        stored = {key: getattr(self.settings, key) for key in keys}
        classifier = copy.deepcopy(self.classifier, shared)
        return replace(self, classifier=classifier, settings=settings.changed(stored))


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Keep out its notices and load reports, which are about what we check ourselves."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        transformers.logging.set_verbosity(level)


def load_backbone(
    settings: ModelSettings, outputs: int = 1, *, to_train: Sequence[str] | None = None
) -> Backbone:
    """`to_train` names the attributes of a new run, to which a stored head is converted."""
    device, name = pick_device(settings), model_name(settings)
    dtype = pick_dtype(settings, device)
    config = read_config(settings, outputs)
    if settings.layers is not None:
        kept_blocks = settings.kept_blocks(read_pretrained_config(settings).get_text_config())
        settings = settings.changed(layers=kept_blocks)
    classifier = skeleton(config, settings, dtype)
    architecture = inspect_architecture(classifier)
    asked, settings = settings.quantization, as_stored(settings, config)
    if settings.quantization != asked:
        logger.info("%s is stored in %s: using that, not %s.", name, settings.quantization, asked)
    head: dict[str, torch.Tensor] = {}
    try:
        with current(device):
            settings = with_placement(settings, classifier, architecture, device, dtype)
            if is_bare_config(name):
                logger.warning("%s is a bare config: the backbone has random weights.", name)
                fill(classifier, architecture, settings, RandomWeights(classifier, device), device, dtype)
                mark = digest([Path(name).read_text(encoding="utf-8"), device.type])
                source = BaseInfo(name=str(Path(name).resolve()), fingerprint=f"random-{mark:016x}")
            else:
                files = weight_files(name, settings.revision)
                source = base_info(name, files)
                checkpoint = Checkpoint(classifier, architecture, settings, list_tensors(files))
                head = _stored_head(classifier, architecture, checkpoint.weights)
                if to_train is not None:
                    last = output_layer(classifier, architecture)
                    if settings.layers and head.pop(f"{last}.weight", None) is not None:
                        logger.info("Starting a new head: that of %s reads a block that is left out.", name)
                        head.pop(f"{last}.bias", None)
                    head = convert_head(head, last, to_train, settings)
                fill(classifier, architecture, settings, checkpoint, device, dtype)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise ModelError(
            f"{name} does not fit on {device} with model.quantization={settings.quantization}. "
            "`lora-rm plan` shows what would."
        ) from error
    return_freed_memory()
    classifier.name_or_path = classifier.config.name_or_path = name
    if architecture.needs_eager:
        classifier.config._attn_implementation = "eager"
    kept = Head(classifier, architecture).initialize(head, settings.head_seed)
    return Backbone(classifier.requires_grad_(False).eval(), architecture, source, settings, dtype, kept)


def _stored_head(empty: Any, architecture: Architecture, weights: Weights) -> dict[str, torch.Tensor]:
    """Read the head apart from the rest: it may have any number of outputs, and stays in fp32."""
    head = {}
    for key, tensor in weights.stored.items():
        for name in (key, f"{empty.base_model_prefix}.{key}"):
            if architecture.in_head(name) and name.endswith((".weight", ".bias")):
                head[name] = weights.read(name) if weights.is_quantized(name) else tensor.read().float()
    return head


def resize_embeddings(classifier: Any, size: int) -> None:
    """Stock resizing draws the new rows at random, so an adapter would not load the same twice."""
    old = classifier.get_input_embeddings().weight
    mean = old.mean(0, dtype=torch.float32)
    rows, device = len(old), old.device
    # On a card, the old table and the new would be there together.
    move(old, "cpu")
    with torch.random.fork_rng(devices=[]):
        classifier.resize_token_embeddings(size, mean_resizing=False)
    new = classifier.get_input_embeddings().weight
    move(new, device)
    new.data[rows:] = mean
