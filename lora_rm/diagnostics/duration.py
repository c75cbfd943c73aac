"""The time of a whole run, stage by stage. docs/fitting.md says what it rests on."""

from lora_rm.batching.schedule import batch_size_for
from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData
from lora_rm.planning.result import Plan
from lora_rm.planning.work import Speed, Work, estimate_reading
from lora_rm.text.pretrained import is_bidirectional, read_pretrained_config
from lora_rm.training.optimizer import Schedule
from lora_rm.training.validation import Validator

# These are the host's work, as timed on one core.
_IMPORT_SECONDS, _REPORT_SECONDS, _SAVE_SECONDS = 10, 2, 1
_TOKENIZED_A_SECOND = 2e5
_FIT_FLOPS = 30e9
# For a weight on a CPU, quantizing takes as long as moving this many bytes. A card waits for the disk.
_QUANTIZING_BYTES, _DISK_RATE = 160, 500e6
_CURVE_DEPTHS, _CURVE_WIDTH = 5, 1024


def stage_seconds(
    config: Config, plan: Plan, data: PreparedData, work: Work, speed: Speed, ids_a_token: int, processes: int
) -> dict[str, float]:
    """Without downloads."""
    train, store, only_the_head = config.train, data.train, not plan.footprint.trained_blocks
    tokenizing = int(store.lengths.sum()) / ids_a_token / _TOKENIZED_A_SECOND
    stages = {"loading": _IMPORT_SECONDS + tokenizing + _loading(plan, speed), "warm_start": 0.0}

    if _has_warm_start(config):
        seen = max(work.steps * batch_size_for(config, store), 256) / len(store.examples())
        share = min(train.warm_start_sequences / len(store.lengths), seen, 1)
        stages["warm_start"] = _fitting(config, plan, share * len(store.lengths))
        if not only_the_head:  # Or its pass is that of the steps.
            stages["warm_start"] += share * speed.seconds(
                estimate_reading(plan, store, ids_a_token, processes)
            )

    stages |= {"steps": speed.seconds(work), "evaluations": 0.0}
    evaluations = 0
    if data.eval:
        evaluations = Validator(config, data, Schedule(config, store)).evaluations
        if train.eval_every:
            evaluations = -(-work.steps // train.eval_every)
        passes = 1 if only_the_head else 1 + evaluations
        stages["evaluations"] = passes * speed.seconds(
            estimate_reading(plan, data.eval, ids_a_token, processes)
        )
    stages["saving"] = _REPORT_SECONDS + _SAVE_SECONDS * (1 + evaluations)

    if train.max_time and sum(stages.values()) > train.max_time:
        return _within(train.max_time, stages)
    return stages


def _has_warm_start(config: Config) -> bool:
    """A trained head is kept, and an encoder's has more than one layer."""
    stored = read_pretrained_config(config.model)
    has_head = any(name.endswith("ForSequenceClassification") for name in stored.architectures or ())
    if config.model.layers or len(config.data.attributes()) > 1:  # Then it starts a new one.
        has_head = False
    return config.train.warm_start and not (has_head or config.train.start_from or is_bidirectional(stored))


def _loading(plan: Plan, speed: Speed) -> float:
    footprint = plan.footprint
    weights = footprint.block_count * max(footprint.active_block_parameters, footprint.expert_parameters)
    seconds = 2 * weights / _DISK_RATE
    if footprint.dequantized_weights and not footprint.on_cuda:
        seconds += weights * _QUANTIZING_BYTES / speed.bandwidth
    return seconds


def _fitting(config: Config, plan: Plan, sequences: float) -> float:
    """For each output: the head, and the narrower heads that compare depths."""

    def flops(width: int) -> float:
        """Eigenvectors, second moments, and the solver's passes over the features."""
        return 9 * width**3 + 6 * sequences * width**2 + 2e4 * sequences * width

    width, outputs = plan.footprint.hidden_width, len(config.data.attributes()) or 1
    return outputs * (flops(width) + _CURVE_DEPTHS * flops(min(width, _CURVE_WIDTH))) / _FIT_FLOPS


def _within(deadline: float, stages: dict[str, float]) -> dict[str, float]:
    """A deadline shortens all but loading and saving."""
    fixed = {name: stages[name] for name in ("loading", "saving")}
    share = max(deadline - sum(fixed.values()), 0) / (sum(stages.values()) - sum(fixed.values()))
    return {name: share * seconds for name, seconds in stages.items()} | fixed
