import logging
import re

import numpy as np
import pytest
import torch

from lora_rm.batching.microbatches import split_step
from lora_rm.batching.schedule import iterate_steps
from lora_rm.data.store import prepare_data
from lora_rm.errors import TrainingError
from lora_rm.losses import Targets
from lora_rm.training.optimizer import copy_weights
from lora_rm.training.step import Stepper
from tests.tiny import make_model
from tests.training.helpers import mixed_sources

pytestmark = pytest.mark.slow


def prepare(backbone, budget=4096, blocks=0, **settings):
    """A stepper, and one step that holds all the data."""
    model = make_model(backbone, **{"data.train": mixed_sources(), "data.eval_fraction": 0, **settings})
    store = prepare_data(model.config.data, model.encoder).train
    stepper = Stepper(model, store, model.config, token_budget=budget, checkpoint_blocks=blocks)
    return stepper, next(iterate_steps(store, batch_size=64))


def take(stepper, step):
    """The step's result, and the gradient that the optimizer was given."""
    seen = {}

    def keep(*arguments):
        seen.update({name: value.grad.clone() for name, value in stepper.parameters.items()})

    with stepper.optimizer.register_step_pre_hook(keep):
        return stepper.run(step), seen


def plain_gradient(stepper):
    """One sequence at a time, one loss, one backward pass, and torch's own clipping."""
    model, store = stepper.model, stepper.store
    ids = np.arange(len(store.lengths))
    rewards = torch.cat([model(torch.from_numpy(store.sequence(i).ids).long()[None]) for i in ids])
    targets = Targets.of(store, ids, store.response_lengths)
    loss = targets.to(model.device).loss(rewards, model.config.loss) / targets.weight.sum()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(stepper.parameters.values(), model.config.train.max_grad_norm)
    gradient = {name: value.grad.clone() for name, value in stepper.parameters.items()}
    model.zero_grad()
    return loss.item(), gradient


def assert_near(gradient, expected, tolerance=1e-4):
    for name, value in expected.items():
        assert (gradient[name] - value).norm() <= tolerance * value.norm() > 0, name


@pytest.mark.parametrize(
    ("packing", "kind"), [("tree", "bradley_terry"), ("tree", "plackett_luce"), ("padded", "hinge")]
)
def test_any_split_gives_the_plain_update(backbone, packing, kind):
    settings = {"train.packing": packing, "loss.kind": kind, "loss.length_penalty": 0.1}
    loss, expected = plain_gradient(prepare(backbone, **settings)[0])
    counts, updated = [], []
    for budget, blocks in [(4096, 0), (100, 2), (1, 4)]:
        stepper, step = prepare(backbone, budget, blocks, **settings)
        result, gradient = take(stepper, step)
        assert result.loss == pytest.approx(loss, rel=1e-5)
        assert_near(gradient, expected)
        counts.append(result.micro_batches)
        updated.append(copy_weights(stepper.parameters))
    assert counts[0] < counts[1] <= counts[2] == 12
    for weights in updated[1:]:
        torch.testing.assert_close(weights, updated[0], rtol=0, atol=2e-5)


@pytest.mark.parametrize("budget", [30, 60, 150, 4096])
def test_micro_batches_are_full_within_budget_and_compute_each_sequence_once(backbone, budget):
    stepper, step = prepare(backbone)
    store, collator = stepper.store, stepper.model.collator
    batches = split_step(store, step.indices, budget, collator)
    pieces = [piece for batch in batches for piece in batch.pieces]
    assert sum(len(piece.sequences) for piece in pieces) == len(store.lengths)
    assert sum(len(batch.examples) for batch in batches) == len(store)
    assert all(piece.tokens <= budget or len(piece.sequences) == 1 for piece in pieces)
    sizes = [max(piece.tokens for piece in batch.pieces) for batch in batches]
    assert sizes == sorted(sizes, reverse=True)
    whole = [batch.pieces[0] for batch in batches if len(batch.pieces) == 1]
    assert sum(piece.tokens <= budget / 2 for piece in whole) <= 1


def test_a_piece_that_runs_twice_drops_the_same_units(backbone):
    stepper, step = prepare(backbone, budget=1, **{"lora.dropout": 0.5})
    seen, rewards = {}, stepper.model.outputs

    def watch(batch):
        values = rewards(batch)
        seen.setdefault(id(batch), []).append((batch, values.tolist()))
        return values

    stepper.model.outputs = watch
    stepper.run(step, rate_factor=0)
    twice = [passes for passes in seen.values() if len(passes) == 2]
    assert twice
    assert all(first == second for (_, first), (_, second) in twice)
    assert rewards(twice[0][0][0]).tolist() != twice[0][0][1]


def limit_memory(stepper, fits):
    """Fail on the way back, when part of the gradient has already been added."""
    rewards = stepper.model.outputs

    def fail(gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(batch):
        values = rewards(batch)
        if values.requires_grad and not fits(batch):
            handle = next(iter(stepper.parameters.values())).register_hook(
                lambda g: (handle.remove(), fail(g))
            )
        return values

    stepper.model.outputs = limited


def test_out_of_memory_shrinks_the_budget_then_checkpoints_and_changes_nothing(backbone, caplog):
    expected = take(*prepare(backbone))[1]
    stepper, step = prepare(backbone)
    longest = stepper.store.lengths.max()
    limit_memory(stepper, lambda batch: batch.tokens <= longest and stepper.checkpoint_blocks >= 2)
    with caplog.at_level(logging.WARNING):
        assert_near(take(stepper, next(stepper.ahead([step])))[1], expected)
    assert (stepper.token_budget, stepper.checkpoint_blocks) == (longest, 2)
    assert re.search(r"step 1\b.*train\.token_budget", caplog.text)


def test_out_of_memory_with_nothing_left_to_try_says_what_to_change(backbone):
    stepper, step = prepare(backbone)
    limit_memory(stepper, lambda batch: False)
    with pytest.raises(TrainingError, match=r"lower data\.max_length"):
        stepper.run(step)


def test_float16_overflow_redoes_the_step_at_a_lower_scale(backbone):
    expected = take(*prepare(backbone))[1]
    stepper, step = prepare(backbone, **{"model.dtype": "float16"})
    stepper.loss_scale = 2.0**24
    result, gradient = take(stepper, step)
    assert not result.skipped
    assert 1 < stepper.loss_scale < 2**24
    assert_near(gradient, expected, 0.05)


def test_a_step_waits_for_the_device_once(backbone, monkeypatch):
    stepper, step = prepare(backbone, budget=60)
    reads = []
    for name in ("item", "__bool__", "__float__", "tolist", "cpu", "numpy"):
        original = getattr(torch.Tensor, name)

        def counted(tensor, original=original):
            reads.extend([tensor] if tensor.is_floating_point() else [])
            return original(tensor)

        monkeypatch.setattr(torch.Tensor, name, counted)
    assert stepper.run(step).micro_batches > 3
    assert len(reads) == 1


def test_hooks_on_saved_tensors_as_offloading_sets_them_change_nothing(backbone):
    expected = take(*prepare(backbone))[1]
    stepper, step = prepare(backbone, budget=40, blocks=2)
    stepper._offloading = torch.autograd.graph.save_on_cpu()
    assert_near(take(stepper, step)[1], expected)


@pytest.mark.gpu
def test_offloading_on_a_gpu_gives_the_same_gradient(backbone):
    expected = take(*prepare(backbone, **{"model.dtype": "float32"}))[1]
    offloaded = prepare(backbone, 40, 2, **{"model.dtype": "float32", "train.offload_activations": True})
    assert_near(take(*offloaded)[1], expected, 1e-3)


def test_a_large_gradient_is_clipped_to_the_limit(backbone):
    result, gradient = take(*prepare(backbone, **{"train.max_grad_norm": 0.01}))
    assert result.grad_norm > 0.02
    assert float(torch.nn.utils.get_total_norm(gradient.values())) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("factor", [1.0, 0.25])
def test_the_schedule_sets_how_far_the_weights_move(backbone, factor):
    stepper, step = prepare(backbone, **{"train.learning_rate": 0.01})
    before = copy_weights(stepper.parameters)
    stepper.run(step, factor)
    for name, value in copy_weights(stepper.parameters).items():
        # Adam's first update is the learning rate times the gradient's sign.
        assert float((value - before[name]).abs().max()) == pytest.approx(0.01 * factor, rel=0.01), name
