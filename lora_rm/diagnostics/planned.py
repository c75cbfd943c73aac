"""The result of `plan`: one backbone's plan, or those of the backbones that suit a device."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lora_rm.config.loading import load_config
from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData, prepare_data
from lora_rm.diagnostics import shortlist
from lora_rm.diagnostics.duration import stage_seconds
from lora_rm.display import format_bytes
from lora_rm.errors import ConfigError
from lora_rm.model.device import dtype_name, pick_device, pick_dtype
from lora_rm.planning.cards import Card, typical_card
from lora_rm.planning.plan import make_plan
from lora_rm.planning.result import Plan
from lora_rm.planning.work import Speed, estimate_work, measured_speed, specified_speed
from lora_rm.text.tokenizer import load_encoder
from lora_rm.training.settings import may_skip_steps, with_length
from lora_rm.training.start_from import with_inherited_settings

_PATIENCE = 2 * 3600
"""The seconds that a recommended run may take, unless `train.max_time` is set."""
_THE_SAME_FOR_ANY_BACKBONE = (
    *("device", "dtype", "card", "cards", "available_bytes", "longest"),
    *("comparisons", "labels", "steps", "tokens", "matmul_flops", "matmul_measured"),
)


@dataclass(frozen=True)
class _Machine:
    config: Config
    card: Card | None
    """None for the device that is here."""
    count: int
    memory: int | None
    """None for what is free here."""

    @property
    def is_cpu(self) -> bool:
        return not self.card and pick_device(self.config.model).type == "cpu"

    @cached_property
    def speed(self) -> Speed:
        if self.card:
            return specified_speed(self.card)
        device = pick_device(self.config.model)
        return measured_speed(device, pick_dtype(self.config.model, device))


def describe_plan(config: Config, card: Card | None, cards: int, is_elsewhere: bool) -> dict[str, Any]:
    config = with_inherited_settings(config)
    memory = config.model.memory if is_elsewhere else None
    if memory and not card and config.model.device.startswith("cuda") and not torch.cuda.is_available():
        card = typical_card(memory)
    machine = _Machine(config, card, cards, memory)
    if cards > 1 and machine.is_cpu:
        raise ConfigError(f"--cards {cards} plans for cards, and this is a CPU. Name them, as in --card T4.")

    name = config.model.name
    folder: Path | str | None
    if name in shortlist.BACKBONES and not Path(name).exists():
        folder = shortlist.downloaded(config.model)
    else:
        folder = name
    if name and folder:
        config = config.changed({"model.name": str(folder)})
        data = None
        if config.data.train:
            encoder, is_open = load_encoder(config.model), may_skip_steps(config)
            data = prepare_data(config.data, encoder, config.train.seed, may_cross_validate=is_open)
        return _one(name, config, machine, data, ids_a_token=1)
    with tempfile.TemporaryDirectory() as scratch:
        data = shortlist.read_as_bytes(config, Path(scratch)) if config.data.train else None
        if name:
            stand_in = shortlist.with_stand_in(config, name, Path(scratch))
            return _one(name, stand_in, machine, data, shortlist.BYTES_A_TOKEN)
        return _several(config, machine, data, Path(scratch))


def _one(
    name: str, config: Config, machine: _Machine, data: PreparedData | None, ids_a_token: int
) -> dict[str, Any]:
    chosen = make_plan(
        config,
        store=data.train if data and ids_a_token == 1 else None,
        longest=_longest(data, ids_a_token) if data else None,
        memory=machine.memory,
        card=machine.card,
        processes=machine.count,
    )
    result = {
        "model": name,
        "device": chosen.footprint.device.type,
        "dtype": dtype_name(chosen.footprint.dtype),
        "card": machine.card.full_name if machine.card else None,
        "cards": machine.count,
        "fits": chosen.fits,
        "peak_bytes": chosen.peak_bytes,
        "available_bytes": chosen.available_bytes,
        "parts": chosen.parts,
        "host_bytes": chosen.host_bytes,
        "available_host_bytes": chosen.available_host_bytes,
        "longest": chosen.longest,
        "settings": chosen.settings,
        "advice": chosen.advice,
    }
    return result | _timed(config, chosen, machine, data, ids_a_token) if data else result


def _longest(data: PreparedData, ids_a_token: int) -> int:
    return -(-int(data.train.lengths.max(initial=1)) // ids_a_token)


def _timed(
    config: Config, chosen: Plan, machine: _Machine, data: PreparedData, ids_a_token: int
) -> dict[str, Any]:
    if data.is_cross_validated and not may_skip_steps(config):  # A listed backbone has a trained head.
        data = replace(data, eval=None, is_cross_validated=False)
    config = with_length(config, data)
    work = estimate_work(config, chosen, data.train, ids_a_token, machine.count)
    stages = stage_seconds(config, chosen, data, work, machine.speed, ids_a_token, machine.count)
    return {
        "comparisons": len(data.train.examples()),
        "labels": int(data.train.examples().is_label.sum()),
        "steps": work.steps,
        "tokens": work.tokens,
        "seconds": sum(stages.values()),
        "stages": stages,
        "matmul_flops": machine.speed.matmul_flops,
        "matmul_measured": machine.card is None,
    }


def _several(config: Config, machine: _Machine, data: PreparedData | None, scratch: Path) -> dict[str, Any]:
    # With its blocks in host memory nearly any backbone fits, and is no good first choice.
    changes = {"model.host_blocks": config.model.host_blocks or 0, "train.max_time": None}
    whole = load_config(None, dict(config), changes)
    longest = _longest(data, shortlist.BYTES_A_TOKEN) if data else 0
    plans: list[dict[str, Any]] = []
    names = shortlist.names_for(machine.is_cpu, longest)
    deep_enough = [name for name in names if shortlist.blocks_of(name) >= (config.model.layers or 0)]
    if not deep_enough:
        raise ConfigError(f"No listed backbone has model.layers={config.model.layers} blocks. Give fewer.")
    for name in deep_enough:
        stand_in = shortlist.with_stand_in(whole, name, scratch)
        planned = _one(name, stand_in, machine, data, shortlist.BYTES_A_TOKEN)
        if not planned["fits"] and not plans:
            raise ConfigError(
                f"Not even {name} fits in {format_bytes(planned['available_bytes'])} with these settings. "
                + " ".join(planned["advice"])
            )
        if not planned["fits"]:
            break
        plans.append(planned)
    backbones = [
        {
            "model": each["model"],
            "is_reward_model": shortlist.BACKBONES[each["model"]].is_reward_model,
            "weight_bytes": each["parts"]["weights"],
        }
        | ({"seconds": each["seconds"]} if data else {})
        for each in plans
    ]
    result = {key: value for key, value in plans[-1].items() if key in _THE_SAME_FOR_ANY_BACKBONE}
    patience = config.train.max_time or _PATIENCE
    return result | {"backbones": backbones, "recommended": _best(backbones, patience) if data else None}


def _best(backbones: list[dict[str, Any]], patience: float) -> str:
    """Of those that finish in time, the largest reward model, or else the largest. Otherwise the smallest."""
    in_time = [each for each in backbones if each["seconds"] <= patience] or backbones[:1]
    trained = [each for each in in_time if each["is_reward_model"]]
    return str((trained or in_time)[-1]["model"])
