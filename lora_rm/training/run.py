"""`train` and `load_data`. They import torch only once the settings and paths have been checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.jupyter import JupyterMixin
from rich.text import Text

from lora_rm.artifacts.run_folder import ADAPTER
from lora_rm.config.keywords import with_keywords
from lora_rm.config.loading import load_config
from lora_rm.config.schema import Config
from lora_rm.display import printable, showing_work
from lora_rm.training.events import Callback
from lora_rm.training.request import checked_config

if TYPE_CHECKING:
    from lora_rm.data.store import PreparedData
    from lora_rm.model.reward_model import RewardModel


@dataclass(frozen=True)
class Run(JupyterMixin):
    """A finished run, which stands for its folder wherever a model is named. `summary` is `summary.json`."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)

    @property
    def adapter(self) -> Path:
        """The folder of the trained adapter."""
        return self.folder / ADAPTER

    def __fspath__(self) -> str:
        return str(self.folder)

    def __rich__(self) -> Text:
        """What a notebook shows."""
        from lora_rm.training.closing import closing_lines

        return Text(printable("\n".join(closing_lines(self.folder, self.summary, in_python=True))))


@showing_work()
def train(
    config: str | Path | Config | None = None,
    *,
    model: str | Path | None = None,
    data: Any = None,
    eval_data: Any = None,
    output: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Sequence[Callback] = (),
    **keywords: Any,
) -> Run:
    """Train a reward model, and write its run folder.

    Settings come from the defaults, then `config` (a YAML file), then `settings` (nested or dotted keys),
    then the named arguments. `data` and `eval_data` take a path, a list of dicts, a `datasets.Dataset`, or
    a list of those. With `resume` and only `output`, the settings are the run's own. Each callback is
    called with every `Event`. Familiar names such as `learning_rate` and `lora_r` work as keywords too.
    """
    named = {"model.name": model, "data.train": data, "data.eval": eval_data, "output": output}
    given = {key: value for key, value in named.items() if value is not None}
    request = checked_config(config, [with_keywords(settings, keywords), given], resume, overwrite)

    from lora_rm.training.preparation import prepare_and_train

    return Run(*prepare_and_train(request, callbacks, resume=resume, overwrite=overwrite))


@showing_work()
def load_data(
    model: "RewardModel | str | Path",
    data: Any = None,
    *,
    eval_data: Any = None,
    settings: Mapping[str, Any] | None = None,
) -> "PreparedData":
    """Read, tokenize and split comparisons as `train` does. The result has the stores `train` and `eval`.

    `model` is a `RewardModel`, whose encoder and settings are used, or the name of a backbone, such as a
    DPO policy, of which no weights are loaded. `eval` is None when nothing is held out.
    """
    from lora_rm.data.store import prepare_data
    from lora_rm.model.reward_model import RewardModel
    from lora_rm.text.tokenizer import load_encoder

    named = {
        key: value for key, value in (("data.train", data), ("data.eval", eval_data)) if value is not None
    }
    if isinstance(model, RewardModel):
        config, encoder = load_config(None, dict(model.config), settings, named), model.encoder
    else:
        config = load_config(None, settings, named, {"model.name": model})
        encoder = load_encoder(config.model, tidies=config.train.hardening)
    # A loop of one's own reads `store.comparisons`, which must hold nothing else.
    comparisons = config.data.changed(labels="comparisons")
    return prepare_data(comparisons, encoder, config.train.seed)
