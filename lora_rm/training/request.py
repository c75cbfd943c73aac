"""What `train` is asked to do. It imports nothing heavy, so that a mistake is refused at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lora_rm.artifacts.locate import locate
from lora_rm.artifacts.protection import check_run_output, files_read
from lora_rm.artifacts.run_folder import ADAPTER, CHECKPOINTS, CONFIG, active_folder, is_finished
from lora_rm.config.loading import load_config
from lora_rm.config.model import ModelSettings
from lora_rm.config.schema import Config
from lora_rm.errors import ConfigError, ModelError
from lora_rm.evaluation.request import read_attacks
from lora_rm.text.pretrained import explain_loading, is_path, model_name
from lora_rm.training.resume import resumed_config


def checked_config(
    config: str | Path | Config | None, overrides: list[Mapping[str, Any]], resume: bool, overwrite: bool
) -> Config:
    """The settings that were given. With `resume`, they are laid over the run's own."""
    if resume and overwrite:
        raise ConfigError("--resume goes on with a run and --overwrite replaces it. Give only one.")
    if isinstance(config, Config):
        request = load_config(None, dict(config), *overrides)
    else:
        request = load_config(config, *overrides)
    output = Path(request.output).expanduser() if request.output else None
    if resume:
        request = _to_resume(request, output)
    if not request.train.start_from:  # Otherwise the earlier run supplies what is missing.
        check_complete(request)
    check_paths(request, output, resume=resume, overwrite=overwrite)
    if request.model.name:
        _find_backbone(request.model)
    return request


def holds_run(request: Config) -> bool:
    return (active_folder(Path(str(request.output)).expanduser()) / CONFIG).is_file()


def _to_resume(given: Config, output: Path | None) -> Config:
    if output is None:
        raise ConfigError("--resume needs the run's folder. Give --output DIR.")
    if holds_run(given):
        return resumed_config(given, active_folder(output))
    # A job that may be restarted always gives --resume, the first time too.
    can_begin = given.train.start_from or (given.model.name and given.data.train)
    if not can_begin or _has_checkpoints(output) or (output / ADAPTER).exists():
        raise ConfigError(
            f"There is no run to resume in {output}: {CONFIG} is missing. If the run ended before it wrote "
            "that, repeat the command that began it."
        )
    return given


def _has_checkpoints(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("step-*"))


def check_complete(config: Config) -> None:
    if not config.model.name:
        raise ConfigError(
            "There is no backbone. Give --model NAME, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    if not config.data.train:
        raise ConfigError("There is no training data. Give --data FILE, or try --data builtin:demo.")


def check_paths(
    config: Config, output: Path | None = None, *, resume: bool = False, overwrite: bool = False
) -> None:
    """What the settings name on this machine must exist, and the output must be free."""
    for key, name in (("model.name", config.model.name), ("model.chat_template", config.model.chat_template)):
        if name and is_path(name) and not Path(name).expanduser().exists():
            raise ModelError(f"Cannot load {key}={name}: there is no such folder or file. Check the path.")
    read_attacks(config.train.attacks)
    folder = active_folder(output or Path())
    # A run that goes on from a checkpoint no longer reads the adapter that it started from.
    has_begun = resume and (is_finished(folder) or _has_checkpoints(folder))
    earlier = []
    if config.train.start_from and not has_begun:
        locate(config.train.start_from)
        earlier.append(config.train.start_from)
    reads = files_read(config, [*config.data.train, *config.data.eval], earlier)
    if output:
        check_run_output(output, reads, resume=resume, overwrite=overwrite)


def _find_backbone(settings: ModelSettings) -> None:
    name = model_name(settings)
    if not Path(name).exists():
        from huggingface_hub import hf_hub_download

        with explain_loading(name):
            hf_hub_download(name, "config.json", revision=settings.revision)
