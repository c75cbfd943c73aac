"""`merge_adapters`. It checks what it is asked before torch is imported, which takes seconds."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lora_rm.artifacts.locate import locate
from lora_rm.artifacts.protection import check_export_output, files_read
from lora_rm.config.data import as_sources
from lora_rm.config.loading import load_config
from lora_rm.config.model import full_dtype_name
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError, suggest
from lora_rm.export.hub import check_repository
from lora_rm.files import Name, as_names

if TYPE_CHECKING:
    import torch

    from lora_rm.export.merging import Merged

_DTYPES = ("float32", "bfloat16", "float16")


@showing_work()
def merge_adapters(
    model: Name | Sequence[Name],
    output: str | Path,
    *,
    weights: Sequence[float] | None = None,
    onto: str = "quantized",
    dtype: "str | torch.dtype | None" = None,
    keep_attributes: bool = False,
    data: Any = None,
    verify: bool = True,
    overwrite: bool = False,
    push_to_hub: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Merged":
    """Fold adapters into their base, and write a classifier that plain transformers loads.

    Args:
        model: A run, an adapter folder or a Hub id; or a list of them, whose updates are averaged.
        output: The folder to write. It appears whole or not at all.
        weights: Each adapter's weight in the average. They are equal by default, and need not sum to one.
        onto: "quantized" merges into the dequantized weights that the adapter was trained against, which
            keeps the rewards. "original" merges into the base's own weights.
        dtype: The type of the stored weights: "bfloat16", "float16" or "float32". By default bfloat16, or
            float32 if bfloat16 moves the rewards past the limit.
        keep_attributes: Write a named label for each attribute. By default their mix, which the setting
            `model.mix` can change, is folded into one label.
        data: Comparisons or labels to measure the drift on, as `train` takes them. By default, the run's
            hold-out.
        verify: Compare the merged model's rewards with the adapter's. Without it, no model is loaded.
        overwrite: Replace an earlier export in `output`, and a model in the Hub's repository.
        push_to_hub: Upload the result to this OWNER/NAME. A new repository is private.
        settings: Dotted keys, as on the command line, such as {"model.name": "moved/base"}.

    Returns:
        The folder, its size and the measured drift. It can be passed to `load` as it is.

    Raises:
        VerificationError: The rewards drifted past the limit, or there is no room to measure that.
    """
    names = as_names(model)
    if not names:
        raise ConfigError("No adapter is named. Try: lora-rm merge-adapters runs/demo --output merged")
    if onto not in ("quantized", "original"):
        raise ConfigError(f"onto is {onto!r}. Use quantized, which keeps the rewards, or original.")
    stored_as = None if dtype is None else full_dtype_name(dtype)
    if stored_as is not None and stored_as not in _DTYPES:
        raise ConfigError(
            f"dtype is {stored_as!r}.{suggest(stored_as, _DTYPES)} Use one of {', '.join(_DTYPES)}."
        )
    shares = _shares(weights, len(names))
    config, output = load_config(None, settings), Path(output).expanduser()
    sources = config.data.eval if data is None else as_sources(data)
    if data is not None and not sources:
        raise ConfigError("The data is empty. Give some comparisons, or None for the run's hold-out.")
    if sources and not verify:
        raise ConfigError("--data is what the merge is verified on, so it cannot go with --no-verify.")
    locations = [locate(name) for name in names]
    reads = [location.folder for location in locations] + files_read(config, sources, names)
    check_export_output(output, reads, overwrite)
    if push_to_hub is not None:
        check_repository(push_to_hub, overwrite)

    from lora_rm.export.members import read_inputs
    from lora_rm.export.merging import merge

    inputs = read_inputs(locations, config.model, shares, onto, stored_as, keep_attributes)
    check_export_output(output, [inputs.members[0].files[0].parent], overwrite)
    return merge(inputs, output, config, sources, verify=verify, push_to_hub=push_to_hub)


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    weights = [1.0] * count if weights is None else list(weights)
    if len(weights) != count:
        raise ConfigError(f"There are {len(weights)} weights for {count} adapters. Give one for each.")
    if not all(weight >= 0 for weight in weights) or not 0 < sum(weights) < math.inf:
        raise ConfigError(f"The weights are {weights}. Give finite numbers from 0 up, not all of them 0.")
    return [weight / sum(weights) for weight in weights]
