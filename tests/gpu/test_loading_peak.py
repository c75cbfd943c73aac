"""Backbones of full size load from a bf16 file, and take a step, within their plans."""

import functools
import math

import pytest
import torch

from lora_rm.artifacts.weights import ALL_ROWS, StoredTensor
from lora_rm.config.loading import load_config
from lora_rm.diagnostics.shapes import write_shape
from lora_rm.model.reward_model import build_model
from lora_rm.planning.memory import held_bytes
from lora_rm.planning.plan import make_plan, with_margin
from tests.builtin.test_recipes import RECIPES
from tests.gpu.helpers import only_on
from tests.gpu.test_memory import peak_of_a_step
from tests.layouts import GEMMA4_SIZES, write_hollow_weights, write_small_files

GIB = 2**30
pytestmark = [pytest.mark.gpu(values=False, gib=24), pytest.mark.slow]


@functools.cache
def _noise():
    return torch.randn(2**24 + 1, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()


@pytest.fixture(autouse=True)
def _nothing_is_read(card, monkeypatch):
    """Reading the holes would take minutes. A real card gets noise, and the simulated one needs no values."""

    def read(stored, rows=ALL_ROWS):
        shape = (len(range(stored.shape[0])[rows]), *stored.shape[1:])
        if len(shape) == 1:
            return torch.ones(shape, dtype=stored.dtype)
        if card:
            return torch.empty(shape, dtype=stored.dtype)
        count = math.prod(shape)
        noise = _noise() if count <= len(_noise()) else _noise().repeat(-(-count // len(_noise())))
        return noise[:count].view(shape)

    monkeypatch.setattr(StoredTensor, "read", read)


def hollow_checkpoint(folder, shape):
    write_shape("tiny" if shape in GEMMA4_SIZES else shape, folder, weights=False)
    if shape in GEMMA4_SIZES:
        write_small_files(folder / "gemma", GEMMA4_SIZES[shape])
        (folder / "gemma/config.json").replace(folder / "config.json")
    write_hollow_weights(folder)
    return folder


def planned(folder, shape, gib, recipe=None):
    if gib * GIB > torch.cuda.mem_get_info()[1]:
        pytest.skip("this card is smaller")
    config = load_config(recipe, {"model.name": hollow_checkpoint(folder, shape), "data.eval_fraction": 0})
    plan = make_plan(config, memory=gib * GIB)
    assert plan.fits
    return config, plan


@pytest.mark.parametrize(
    ("shape", "gib"),
    [
        only_on("8.6", "e2b", 8, name="Gemma 4 E2B on 8 GB"),
        only_on("7.5", "e4b", 12, name="Gemma 4 E4B on 12 GB"),
        only_on("8.6", "12b", 12, name="Gemma 4 12B on 12 GB"),
        only_on("7.5", "8b", 6, name="Qwen3-8B on 6 GB"),
    ],
)
def test_a_backbone_with_a_large_table_loads_and_takes_a_step(shape, gib, tmp_path):
    config, plan = planned(tmp_path, shape, gib)
    assert peak_of_a_step(config, plan) <= min(with_margin(plan.parts), plan.available_bytes)


def check_loading(plan, model, peak):
    loaded = sum(plan.parts[part] for part in ("weights", "embeddings", "adapters"))
    visitor = max(plan.footprint.block_bytes[: plan.host_blocks], default=0)
    assert held_bytes(model) + visitor == pytest.approx(loaded, rel=0.01)
    assert peak <= plan.peak_bytes
    # The start-up checks hold a copy of the adapters, and take one pass.
    assert peak <= loaded + plan.parts["adapters"] + plan.parts["workspace"] + 2**27


def check_loading_and_a_step(config, plan):
    peak = peak_of_a_step(config, plan, functools.partial(check_loading, plan))
    assert with_margin(plan.parts) <= plan.available_bytes
    assert peak == pytest.approx(plan.peak_bytes, abs=with_margin(plan.parts) - plan.peak_bytes)


@pytest.mark.parametrize(
    "recipe",
    # On capability 7.5, one recipe for each length limit.
    [only_on("7.5" if path.stem in ("6gb", "16gb") else "8.6", path, name=path.stem) for path in RECIPES],
)
def test_a_recipe_at_full_size_takes_what_the_plan_says(recipe, tmp_path):
    shape = load_config(recipe).model.name.removeprefix("Qwen/Qwen3-").lower()
    check_loading_and_a_step(*planned(tmp_path, shape, int(recipe.stem.removesuffix("gb")), recipe))


@pytest.mark.gpu(capability="8.6")
def test_30b_a3b_takes_a_step_on_24_gb_within_the_plan(tmp_path):
    config, plan = planned(tmp_path, "30b-a3b", 24, "24gb")
    assert plan.token_budget >= 4096
    assert plan.parts["weights"] > 14 * GIB
    check_loading_and_a_step(config, plan)


@pytest.mark.gpu(capability="8.6")
@pytest.mark.parametrize("shape", ["0.6b", "1.7b"])
def test_the_small_listed_backbones_load_within_their_plans(shape, tmp_path):
    config, plan = planned(tmp_path, shape, 4)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = build_model(load_config(None, dict(config), plan.settings))
    check_loading(plan, model, torch.cuda.max_memory_allocated() - before)
