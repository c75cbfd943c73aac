"""Choosing a device, and how much memory it has."""

from unittest import mock

import pynvml
import pytest
import torch

from lora_rm.config.model import ModelSettings
from lora_rm.errors import ConfigError
from lora_rm.model import device
from lora_rm.model.device import free_memory, pick_device, pick_dtype

CPU = torch.device("cpu")


@pytest.fixture
def machine(monkeypatch):
    """A machine whose driver gives this name, version and capability, and whose torch cannot start CUDA."""

    def set_up(answer, cuda=None):
        name, driver, capability = (answer or ",,").split(",")
        missing = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        monkeypatch.setattr(pynvml, "nvmlInit", mock.Mock(side_effect=None if answer else missing))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda index: index)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: name)
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", driver.strip)
        monkeypatch.setattr(
            pynvml, "nvmlDeviceGetCudaComputeCapability", lambda _: tuple(map(int, capability.split(".")))
        )
        monkeypatch.setattr(torch.version, "cuda", cuda)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("LORA_RM_DEVICE")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for clear in (device.why_no_gpu.cache_clear, device._warn_once.cache_clear):
        clear()
    yield set_up
    device.why_no_gpu.cache_clear()


@pytest.mark.parametrize(
    ("answer", "cuda", "cause", "fix"),
    [
        ("NVIDIA GeForce RTX 3060, 581.15, 8.6", None, "CPU-only build", "--torch-backend cu130"),
        ("NVIDIA GeForce RTX 3060, 550.54.14, 8.6", "13.0", "with driver 550", "--torch-backend cu126"),
        ("NVIDIA GeForce GTX 1080, 581.15, 6.1", None, "GTX 1080", "--torch-backend cu126"),
        ("NVIDIA GeForce RTX 5090, 572.16, 12.0", "13.0", "RTX 5090", "Update the NVIDIA driver to 580"),
        ("Tesla T4, 470.82.01, 7.5", "13.0", "with driver 470", "Update the NVIDIA driver"),
        ("Tesla M40, 550.54.14, 5.2", None, "M40", "no other build helps"),
    ],
)
def test_a_card_that_torch_cannot_use_is_named_with_the_fix(machine, caplog, answer, cuda, cause, fix):
    machine(answer, cuda)
    assert pick_device(ModelSettings()) == pick_device(ModelSettings()) == CPU
    assert caplog.text.count("the CPU") == 1
    assert cause in caplog.text
    assert fix in caplog.text
    with pytest.raises(ConfigError, match=fix):
        pick_device(ModelSettings(device="cuda"))


@pytest.mark.parametrize(("capability", "kind"), [((6, 1), "cpu"), ((7, 5), "cuda"), ((12, 1), "cuda")])
def test_a_card_that_the_build_has_no_kernels_for_is_not_used(machine, monkeypatch, caplog, capability, kind):
    answers = {"is_available": True, "device_count": 1, "get_device_name": "card"}
    answers |= {"get_device_capability": capability, "get_arch_list": ["sm_75", "sm_90a", "sm_120"]}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert pick_device(ModelSettings()).type == kind
    assert ("--torch-backend cu126" in caplog.text) == (kind == "cpu")


def test_nothing_is_said_without_a_card_or_when_it_is_hidden(machine, monkeypatch, caplog):
    machine(None)
    assert pick_device(ModelSettings()) == CPU
    device.why_no_gpu.cache_clear()
    machine("NVIDIA GeForce RTX 3060, 581.15, 8.6")
    assert pick_device(ModelSettings(device="cpu")) == CPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device(ModelSettings()) == CPU
    assert not caplog.text


def test_the_compute_type_follows_the_device():
    assert pick_dtype(ModelSettings(), torch.device("cuda", 0)) == torch.float16
    assert pick_dtype(ModelSettings(), CPU) == torch.float32


@pytest.mark.parametrize(
    ("names", "prefix"),
    [
        (("memory.max", "memory.current", "memory.stat"), ""),
        (("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"), "total_"),
    ],
)
def test_free_host_memory_keeps_to_a_containers_limit(tmp_path, monkeypatch, names, prefix):
    monkeypatch.setattr(device, "CGROUP", tmp_path)
    (tmp_path / "memory").mkdir()
    statistics = f"anon 500\n{prefix}inactive_file 150\n{prefix}active_file 50\n"
    for name, text in zip(names, ("1000\n", "700\n", statistics), strict=True):
        (tmp_path / name).write_text(text, encoding="ascii")
    assert free_memory(CPU) == 500
    (tmp_path / names[0]).write_text("max\n", encoding="ascii")
    assert free_memory(CPU) > 2**20
