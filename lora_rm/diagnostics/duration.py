"""The time of a whole run, stage by stage."""

from lora_rm.batching.schedule import batch_size_for
from lora_rm.config.schema import Config
from lora_rm.data.store import PreparedData, Store
from lora_rm.planning.result import Plan
from lora_rm.planning.work import Speed, Work, estimate_reading
from lora_rm.training.editor import LABELLED_RESPONSES
from lora_rm.training.hardening import EDITS_A_RESPONSE, edited_responses
from lora_rm.training.optimizer import Schedule
from lora_rm.training.settings import USUAL_DEPTH, chooses_depth, fits_new_head
from lora_rm.training.step_edits import SEQUENCES_A_STEP, has_step_edits
from lora_rm.training.validation import Validator
from lora_rm.training.warm_start import MORE_WITHOUT_STEPS

# These are the host's work, as timed on one core.
_IMPORT_SECONDS, _REPORT_SECONDS, _SAVE_SECONDS = 10, 2, 1
_TOKENIZED_A_SECOND = 2e5
_FIT_FLOPS = 30e9
# For a weight on a CPU, quantizing takes as long as moving this many bytes. A card waits for the disk.
_QUANTIZING_BYTES, _DISK_RATE = 160, 500e6
# As a share of a labelled sequence's: edits share their prompt, and many are short.
_TOKENS_IN_AN_EDIT = 0.6
_CURVE_PLACES, _CURVE_WIDTH = 10, 1024


def stage_seconds(
    config: Config, plan: Plan, data: PreparedData, work: Work, speed: Speed, ids_a_token: int, processes: int
) -> dict[str, float]:
    """Without downloads, at the usual depth, and with no early end."""
    train, store, sequences = config.train, data.train, len(data.train.lengths)
    tokenizing = int(store.lengths.sum()) / ids_a_token / _TOKENIZED_A_SECOND
    stages = {"loading": _IMPORT_SECONDS + tokenizing + _loading(plan, speed), "warm_start": 0.0}
    kept = USUAL_DEPTH if chooses_depth(config) else 1.0

    def reading(part: Store) -> float:
        return speed.seconds(estimate_reading(plan, part, ids_a_token, processes))

    a_sequence = reading(store) / sequences
    if fits_new_head(config):
        first = read = min(train.warm_start_sequences, sequences)
        if work.steps:
            seen = max(work.steps * batch_size_for(config, store), 256) / len(store.examples())
            first = read = min(first, round(seen * sequences))
        else:
            read = min(train.warm_start_sequences * MORE_WITHOUT_STEPS, sequences)
        stages["warm_start"] = _fitting(config, plan, read) + a_sequence * (first + kept * (read - first))

    stages |= {"steps": kept * speed.seconds(work), "evaluations": 0.0, "hardening": 0.0}
    if has_step_edits(config):
        own = batch_size_for(config, store) * sequences / len(store.examples())
        stages["steps"] *= 1 + SEQUENCES_A_STEP / own
    evaluations = 0
    if data.eval and not data.is_cross_validated:
        evaluations = Validator(config, data, Schedule(config, store)).evaluations
        if train.eval_every:
            evaluations = -(-work.steps // train.eval_every)
        passes = 1 + evaluations + bool(work.steps and train.hardening)
        stages["evaluations"] = passes * kept * reading(data.eval)
    if train.hardening:
        edits = 2 * edited_responses(len(store.examples())) * EDITS_A_RESPONSE
        labelled = min(LABELLED_RESPONSES, sequences) if work.steps else 0
        stages["hardening"] = kept * a_sequence * (labelled + _TOKENS_IN_AN_EDIT * edits)
    stages["saving"] = _REPORT_SECONDS + _SAVE_SECONDS * (1 + evaluations)

    if train.max_time and sum(stages.values()) > train.max_time:
        return _within(train.max_time, stages)
    return stages


def _loading(plan: Plan, speed: Speed) -> float:
    footprint = plan.footprint
    weights = footprint.block_count * max(footprint.active_block_parameters, footprint.expert_parameters)
    seconds = 2 * weights / _DISK_RATE
    if footprint.dequantized_weights and not footprint.on_cuda:
        seconds += weights * _QUANTIZING_BYTES / speed.bandwidth
    return seconds


def _fitting(config: Config, plan: Plan, sequences: float) -> float:
    """For each output: the head, and the narrower heads that compare depths and tokens."""

    def flops(width: int) -> float:
        """Eigenvectors, second moments, and the solver's passes over the features."""
        return 9 * width**3 + 6 * sequences * width**2 + 2e4 * sequences * width

    width, outputs = plan.footprint.hidden_width, len(config.data.attributes()) or 1
    return outputs * (flops(width) + _CURVE_PLACES * flops(min(width, _CURVE_WIDTH))) / _FIT_FLOPS


def _within(deadline: float, stages: dict[str, float]) -> dict[str, float]:
    """A deadline shortens all but loading, hardening and saving."""
    fixed = {name: stages[name] for name in ("loading", "hardening", "saving")}
    share = max(deadline - sum(fixed.values()), 0) / (sum(stages.values()) - sum(fixed.values()))
    return {name: share * seconds for name, seconds in stages.items()} | fixed
