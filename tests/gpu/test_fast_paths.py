"""The card's own kernels give the plain results, and are left out where they do not."""

import functools

import pytest

from lora_rm.config.loading import load_config
from lora_rm.diagnostics.doctor import run_checks
from tests.gpu.helpers import Operators, distance, flat, has_flash, only_on
from tests.training.test_step import prepare, take

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
FLASH, EFFICIENT = "_flash_attention_backward", "_efficient_attention_backward"
PLAIN = {"model.device": "cpu", "model.dtype": "float32", "model.fused": False, "train.packing": "padded"}
UNQUANTIZED = {"model.quantization": "none", "model.dtype": "float16"}


@functools.cache
def plain_gradient(backbone):
    return flat(take(*prepare(backbone, **UNQUANTIZED | PLAIN))[1])


def step_on_card(backbone, change=None, **settings):
    """The gradient's distance from the plain one on the CPU, and the operators of a step after the probes."""
    with Operators(change) as seen:
        stepper, step = prepare(backbone, **UNQUANTIZED | settings)
        seen.counts.clear()
        gradient = take(stepper, step)[1]
    return distance(flat(gradient), plain_gradient(backbone)), seen.counts


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        only_on("8.6", "qwen3", {}, name="qwen3"),
        only_on("7.5", "llama", {"model.dtype": "float32", "model.quantization": "int8"}, name="llama"),
        only_on("8.6", "gemma2", {"model.quantization": "none", "model.dtype": "bfloat16"}, name="gemma2"),
        only_on("7.5", "gpt2", {"model.quantization": "fp4"}, name="gpt2"),
    ],
)
def test_the_doctor_finds_nothing_wrong(backbone_of, architecture, settings, monkeypatch):
    # The doctor times int8 products on a full micro-batch, and no test reads a time.
    monkeypatch.setattr("lora_rm.diagnostics.doctor._INT8_TOKENS", 32)
    checks = list(run_checks(load_config(None, {"model.name": backbone_of(architecture)}, settings)))
    # The allocator's rounding outweighs a tiny model's tensors.
    assert [check for check in checks if check.passed is False and "memory" not in check.name] == []
    assert {"prefix tree", "host embeddings", "offloading", "host blocks"} <= {
        check.name for check in checks if check.passed
    }


def test_a_tree_takes_one_call_a_block_of_the_fastest_kernel(backbone):
    error, counts = step_on_card(backbone)
    assert error < 0.02
    assert (counts[FLASH], counts[EFFICIENT]) == ((4, 0) if has_flash() else (0, 4))
    assert counts["_fused_rms_norm_backward"] > 0


def test_a_sliding_window_has_the_right_gradient(backbone_of):
    assert step_on_card(backbone_of("mistral"))[0] < 0.02


def missing(name, result):
    if "_attention_" in name:
        raise RuntimeError("This kernel was not enabled for build.")
    return result


def wrong_output(name, result):
    return (result[0] * 1.05, *result[1:]) if name.endswith("_attention_forward") else result


def wrong_gradient(name, result):
    return (*result[:2], result[2] * 1.05, *result[3:]) if name.endswith("_attention_backward") else result


@pytest.mark.gpu(capability="8.6")
@pytest.mark.parametrize("fault", [missing, wrong_output, wrong_gradient])
def test_faulty_attention_kernels_give_way_to_the_masked_path(backbone, fault, caplog):
    error, counts = step_on_card(backbone, fault)
    assert error < 0.02
    assert counts[FLASH] == counts[EFFICIENT] == 0
    assert "masked attention" in caplog.text


@pytest.mark.gpu(capability="8.6")
def test_without_flash_attention_the_efficient_kernel_is_used(backbone):
    error, counts = step_on_card(
        backbone, lambda name, result: missing(name, result) if "flash" in name else result
    )
    assert error < 0.02
    assert (counts[FLASH], counts[EFFICIENT]) == (0, 4)


@pytest.mark.parametrize("dtype", ["float16", only_on("8.6", "bfloat16", name="bfloat16")])
def test_int8_products_give_nearly_the_exact_gradient(backbone, dtype):
    error, counts = step_on_card(backbone, **{"train.products": "int8", "model.dtype": dtype})
    assert error < 0.2
    assert counts["int8_linear_matmul"] + counts["_int_mm"] > 0
