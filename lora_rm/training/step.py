"""One optimizer step. Its result depends on its comparisons alone, not on how memory made it be split."""

import gc
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lora_rm.batching.collators import Batch
from lora_rm.batching.microbatches import MicroBatch, split_by_budget, split_step
from lora_rm.batching.schedule import Step
from lora_rm.config.schema import Config
from lora_rm.data.examples import Indices
from lora_rm.data.store import Store
from lora_rm.errors import TrainingError
from lora_rm.model.device import is_out_of_memory
from lora_rm.model.offloading import offloading
from lora_rm.model.overflow import widen
from lora_rm.model.reward_model import RewardModel
from lora_rm.records import Encoded, digest
from lora_rm.training.checkpoint import Memory, Tensors
from lora_rm.training.distributed import Processes
from lora_rm.training.objective import Objective
from lora_rm.training.optimizer import (
    build_optimizer,
    copy_weights,
    optimizer_tensors,
    restore_optimizer,
    set_weights,
)
from lora_rm.training.step_edits import StepEdits, edit_loss

logger = logging.getLogger(__name__)

_FIRST_LOSS_SCALE = 2.0**12
_SCALE_GROWS_EVERY = 200
_BUDGET_KEPT = 0.7


@dataclass(frozen=True, slots=True)
class StepResult:
    """Figures for the whole step, over all processes."""

    loss: float
    correct: float
    decided: int
    """The comparisons that are not ties, of which `correct` were ranked rightly before the update."""
    tokens: int
    micro_batches: int
    grad_norm: float
    skipped: bool
    """The loss or the gradient was not finite, and the weights were left alone."""

    def figures(self) -> dict[str, Any]:
        accuracy = self.correct / self.decided if self.decided and not self.skipped else None
        names = ("loss", "grad_norm", "skipped", "tokens", "micro_batches")
        return {name: getattr(self, name) for name in names} | {"accuracy": accuracy}


class Stepper:
    """Takes steps on a store's comparisons, and owns what a step may change about the use of memory."""

    def __init__(
        self,
        model: RewardModel,
        store: Store,
        config: Config,
        *,
        token_budget: int,
        checkpoint_blocks: int = 0,
        processes: Processes | None = None,
        objective: Objective | None = None,
        edits: StepEdits | None = None,
    ) -> None:
        self.model, self.store, self.config, self.edits = model, store, config, edits
        self.processes = processes or Processes()
        self.token_budget, self.checkpoint_blocks = token_budget, checkpoint_blocks
        self.objective = objective or Objective(store, config, model.device)
        self.parameters = model.trained_parameters() | self.objective.parameters
        self.optimizer = build_optimizer(model, config.train, list(self.objective.parameters.values()))
        self.loss_scale = _FIRST_LOSS_SCALE if model.dtype == torch.float16 else 1.0
        self._ready: dict[tuple[Step, int], list[MicroBatch]] = {}
        offloads = model.config.train.offload_activations and model.device.type == "cuda"
        self._offloading: AbstractContextManager[object] = offloading() if offloads else nullcontext()
        model.checkpoint_blocks(checkpoint_blocks)

    def ahead(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yield `steps`, splitting and collating each one in a thread while the one before it runs."""
        remaining = iter(steps)

        def prepare() -> dict[tuple[Step, int], list[MicroBatch]]:
            step, budget = next(remaining, None), self.token_budget
            return {} if step is None else {(step, budget): self._split(step, budget)}

        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(prepare)
            while ready := following.result():
                self._ready, following = ready, pool.submit(prepare)
                yield next(iter(ready))[0]

    def run(self, step: Step, rate_factor: float = 1.0) -> StepResult:
        """Update the weights at `rate_factor` times the peak learning rate."""
        self.model.train()
        scale = self.loss_scale
        while True:
            scale = scale if self.model.dtype == torch.float16 else 1.0
            sums = self._accumulate_within_memory(step, scale)
            gradients = self._add_gradients()
            norm = torch.nn.utils.get_total_norm(gradients).to(sums.device) / scale
            # The one point in a decoder's step at which the host waits for the device.
            *figures, grad_norm = torch.cat([self.processes.add(sums), norm[None]]).tolist()
            loss, correct, decided, tokens, micro_batches = figures
            if math.isfinite(loss + grad_norm):
                break
            # float16 overflowed. Redoing the step, where a GradScaler would drop it, loses no data.
            if math.isfinite(loss) and scale > 1:
                scale = max(scale / 4, 1.0)
            elif not widen(self.model):
                break
        skipped = not math.isfinite(loss + grad_norm)
        if not skipped:
            limit = self.config.train.max_grad_norm or math.inf
            if (factor := min(1.0, limit / (grad_norm + 1e-6)) / scale) != 1:
                torch._foreach_mul_(gradients, factor)
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak_lr"] * rate_factor
            self.optimizer.step()
            grows = self.model.dtype == torch.float16 and step.number % _SCALE_GROWS_EVERY == 0
            self.loss_scale = scale * 2 if grows else scale
        self.optimizer.zero_grad()
        return StepResult(loss, correct, int(decided), int(tokens), int(micro_batches), grad_norm, skipped)

    def tensors(self) -> dict[str, Tensors]:
        optimizer = optimizer_tensors(self.optimizer, self.parameters)
        return {"weights": copy_weights(self.parameters), "optimizer": optimizer}

    def record(self, memory: Memory) -> None:
        memory.token_budget, memory.checkpoint_blocks = self.token_budget, self.checkpoint_blocks
        memory.loss_scale, memory.overflowed = self.loss_scale, self.model.overflowed

    def restore(self, tensors: dict[str, Tensors], memory: Memory) -> None:
        if memory.overflowed:
            widen(self.model)
        if memory.loss_scale > 1:
            self.loss_scale = memory.loss_scale
        set_weights(self.parameters, tensors["weights"])
        restore_optimizer(self.optimizer, self.parameters, tensors.get("optimizer", {}))

    def _split(self, step: Step, budget: int) -> list[MicroBatch]:
        return split_step(self.store, step.indices, budget, self.model.collator)

    def _accumulate_within_memory(self, step: Step, scale: float) -> Tensor:
        while True:
            batches = self._ready.get((step, self.token_budget)) or self._split(step, self.token_budget)
            self.optimizer.zero_grad()
            try:
                return self._accumulate(step, batches, scale)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback would keep the failed pass's activations alive.
            gc.collect()
            torch.cuda.empty_cache()
            self._use_less_memory(step, batches)

    def _use_less_memory(self, step: Step, batches: list[MicroBatch]) -> None:
        largest = max((piece.tokens for batch in batches for piece in batch.pieces), default=0)
        longest = int(self.store.lengths[self.store.select(step.indices).sides].max(initial=0))
        blocks = self.model.trained_blocks
        if min(largest, self.token_budget) > longest:
            self.token_budget = max(int(min(largest, self.token_budget) * _BUDGET_KEPT), longest)
        elif self.checkpoint_blocks < blocks:
            self.checkpoint_blocks = min(self.checkpoint_blocks + math.ceil(blocks / 4), blocks)
            self.model.checkpoint_blocks(self.checkpoint_blocks)
        else:
            planned = self.model.config
            fix = "set train.offload_activations=true"
            if planned.train.offload_activations:
                fix = f"raise model.host_blocks from {planned.model.host_blocks}"
            raise TrainingError(
                f"Out of memory at step {step.number} on one sequence of {longest} tokens, with every block "
                f"checkpointed. Close other programs on the card, or {fix}, and resume. Or start again with "
                "a lower data.max_length or a smaller model: see `lora-rm plan`."
            )
        logger.warning(
            "Out of memory at step %d. Redoing it with train.token_budget=%d and train.checkpoint_blocks=%d.",
            *(step.number, self.token_budget, self.checkpoint_blocks),
        )

    def _accumulate(self, step: Step, batches: list[MicroBatch], scale: float) -> Tensor:
        """Leave this process's gradient in the parameters, and return the sums behind `StepResult`."""
        device = self.model.device
        sums, weight = torch.zeros(5, device=device), step.total_weight or 1.0
        for number, batch in enumerate(batches):
            with self._with_gradient(step, batch.pieces, number) as outputs:
                loss, counts = self.objective.loss(outputs, batch.examples, batch.ids)
                sums[:3] += torch.cat([loss.detach()[None] / weight, counts])
                (loss / weight * scale).backward()
        sums[3] += sum(piece.tokens for batch in batches for piece in batch.pieces)
        sums[4] += len(batches)
        if self.edits:
            sums[3] += self._accumulate_edits(step, *self.edits.draw(step.number, self.processes), scale)
        return sums

    def _accumulate_edits(self, step: Step, sequences: list[Encoded], pairs: Indices, scale: float) -> int:
        """Return how many tokens that took."""
        if not sequences:
            return 0
        groups = split_by_budget(sequences, self.token_budget, self.model.collator)
        pieces = [self.model.collator([sequences[at] for at in group]) for group in groups]
        places, readout = np.argsort(np.concatenate(groups)), self.objective.readout(self.parameters)
        with self._with_gradient(step, pieces, -1) as outputs:
            (edit_loss(outputs, places[pairs], readout) * scale).backward()
        return sum(piece.tokens for piece in pieces)

    @contextmanager
    def _with_gradient(self, step: Step, pieces: Sequence[Batch], number: int) -> Iterator[Tensor]:
        """The outputs of pieces that cannot be in memory together, for one `backward`.

        All but the last are got without a graph, and run again afterwards to pass their gradient on.
        """
        *early, last = range(len(pieces))
        with torch.no_grad():
            held = [self._outputs(step, pieces, number, piece).requires_grad_() for piece in early]
        with self._offloading:
            outputs = self._outputs(step, pieces, number, last)
        yield torch.cat([*held, outputs])
        for piece in early:
            with self._offloading:
                outputs = self._outputs(step, pieces, number, piece)
            outputs.backward(held[piece].grad)

    def _outputs(self, step: Step, pieces: Sequence[Batch], number: int, piece: int) -> Tensor:
        if self.config.model.dropout or self.config.lora.dropout:
            # A piece that runs twice drops the same units, and a checkpoint needs no random state.
            torch.manual_seed(
                digest([self.config.train.seed, step.number, self.processes.rank, number, piece])
            )
        return self.model.outputs(pieces[piece])

    def _add_gradients(self) -> list[Tensor]:
        """Sum the gradients over the processes, in one exchange."""
        gradients = []
        for parameter in self.parameters.values():
            if parameter.requires_grad:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                gradients.append(parameter.grad)
        if self.processes.size > 1:
            total = self.processes.add(torch.cat([gradient.reshape(-1) for gradient in gradients]))
            for gradient, part in zip(gradients, total.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(part.view_as(gradient))
        return gradients
