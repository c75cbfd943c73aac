"""The result of `plan`: one backbone's plan, or those of the backbones that suit a device."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lora_rm.config.loading import load_config
from lora_rm.config.schema import Config
from lora_rm.data.run_columns import with_criteria
from lora_rm.data.splits import fraction_of, held_out, is_yardstick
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
from lora_rm.training.start_from import earlier_adapter, earlier_split, with_inherited_settings

_PATIENCE = 2 * 3600
"""The seconds that a recommended run may take, unless `train.max_time` is set."""
_BESIDE_THE_BACKBONES = (
    *("device", "dtype", "card", "cards", "available_bytes", "longest"),
    *("comparisons", "labels", "held_out", "cross_validated", "steps", "tokens"),
    *("matmul_flops", "matmul_measured"),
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
    config, earlier = with_inherited_settings(config), None
    if start_from := earlier_adapter(config):
        earlier = earlier_split(start_from.run_folder, is_own=False)
    else:
        config = config.changed(data=with_criteria(config.data))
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
            encoder = load_encoder(config.model, tidies=config.train.hardening)
            is_open = may_skip_steps(config)
            data = prepare_data(config.data, encoder, config.train.seed, earlier, may_cross_validate=is_open)
        return _one(name, config, machine, data, ids_a_token=1)
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = shortlist.with_stand_in(config, name, Path(scratch)) if name else None
        is_open = may_skip_steps(stand_in) if stand_in else config.leaves_steps_open()
        data = shortlist.read_as_bytes(config, Path(scratch), earlier, is_open) if config.data.train else None
        if name and stand_in:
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
    config = with_length(config, data)
    work = estimate_work(config, chosen, data.train, ids_a_token, machine.count)
    stages = stage_seconds(config, chosen, data, work, machine.speed, ids_a_token, machine.count)
    return {
        "comparisons": len(data.train.examples()),
        "labels": int(data.train.examples().is_label.sum()),
        "held_out": len(data.eval.given().examples()) if data.eval and not data.is_cross_validated else 0,
        "cross_validated": data.is_cross_validated,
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
    divided = _with_hold_out(data, config) if data and data.is_cross_validated else data
    for name in deep_enough:
        stand_in = shortlist.with_stand_in(whole, name, scratch)
        own = data if may_skip_steps(stand_in) else divided
        planned = _one(name, stand_in, machine, own, shortlist.BYTES_A_TOKEN)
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
        | ({"seconds": each["seconds"], "steps": each["steps"]} if data else {})
        for each in plans
    ]
    best = _best(plans, config.train.max_time or _PATIENCE) if data else plans[-1]
    result = {key: value for key, value in best.items() if key in _BESIDE_THE_BACKBONES}
    return result | {"backbones": backbones, "recommended": best["model"] if data else None}


def _with_hold_out(data: PreparedData, config: Config) -> PreparedData:
    """Few examples, as a backbone that needs steps divides them. The data may be a stream, read only once."""
    store = data.train
    is_held = held_out(store, fraction_of(config.data), config.train.seed)
    held = store.part(is_held & is_yardstick(store)) if is_held.any() else None
    return replace(data, train=store.part(~is_held), eval=held, is_cross_validated=False)


def _best(plans: list[dict[str, Any]], patience: float) -> dict[str, Any]:
    """The largest of the best kind that finishes in time. Otherwise the smallest.

    Few labels are best all used, since a tenth of them could not show that the result works.
    """
    in_time = [each for each in plans if each["seconds"] <= patience] or plans[:1]
    whole = [each for each in in_time if each["cross_validated"]]
    trained = [each for each in in_time if shortlist.BACKBONES[each["model"]].is_reward_model]
    return (whole or trained or in_time)[-1]
