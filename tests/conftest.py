import gc
import io
import json
import logging
import os
import signal
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest

_cache = tempfile.TemporaryDirectory(prefix="lora-rm-tests-", ignore_cleanup_errors=True)
os.environ["LORA_RM_CACHE"] = _cache.name
# Tiny models gain nothing from threads, and test processes run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# The tests see the libraries' own defaults.
os.environ.pop("USE_HUB_KERNELS", None)

_CAPABILITIES = ("7.5", "8.6")


def _card_options(node):
    markers = list(node.iter_markers("gpu"))
    return {key: value for marker in reversed(markers) for key, value in marker.kwargs.items()}


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("gpu"):
        import torch

        metafunc.parametrize("card", ["real"] if torch.cuda.is_available() else _CAPABILITIES, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def is_wanted(item):
        capability = _card_options(item).get("capability")
        return not capability or item.callspec.params["card"] in (capability, "real")

    items[:] = filter(is_wanted, items)
    for item in items:
        if "backbone_of" in item.fixturenames or any(map(item.get_closest_marker, ("gpu", "hub"))):
            item.add_marker("slow")


@pytest.fixture(scope="module", autouse=True)
def _quick_garbage_collection():
    """Every merge collects garbage, which would walk all of torch and whatever has been imported since."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def card(request, monkeypatch):
    """Run a `gpu` test offline on the real card, giving None, or else on each simulated one, giving that.

    The marker takes `capability` to simulate only one, `simulated=True` for a test that a real card cannot
    run, and the `gib`, `count` and `values` of `simulate`.
    """
    if not hasattr(request, "param"):
        yield None
        return
    import torch

    from tests.simulated_card import forget_the_card, simulate

    options = _card_options(request.node)
    monkeypatch.setenv("LORA_RM_DEVICE", "cuda")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if request.param != "real":
        sizes = {key: options[key] for key in ("gib", "count", "values") if key in options}
        with simulate(tuple(map(int, request.param.split("."))), **sizes) as simulated:
            yield simulated
        return
    if options.get("simulated"):
        pytest.skip("needs the simulated card: run it with CUDA_VISIBLE_DEVICES set to nothing")
    if torch.cuda.device_count() < options.get("count", 1):
        pytest.skip(f"needs {options['count']} cards")
    yield None
    forget_the_card()
    gc.collect()
    for index in reversed(range(options.get("count", 1))):
        torch.cuda.set_device(index)
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _environment(request):
    if request.node.get_closest_marker("hub"):
        request.getfixturevalue("_hub")


@pytest.fixture(scope="session", autouse=True)
def _cpu_by_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORA_RM_DEVICE", "cpu")
        patch.delenv("LORA_RM_DTYPE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    with mock.patch("os.fsync", lambda _: None):
        yield


@pytest.fixture(scope="session", autouse=True)
def _signals_are_heard():
    """`nohup` and a shell's `&` make a process and its children ignore signals that tests send."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(scope="session")
def _hub():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")


@pytest.fixture(scope="session")
def backbone_of(tmp_path_factory):
    """The folder of a tiny model of the given architecture, made once."""
    from tests.tiny import make_backbone

    root = tmp_path_factory.mktemp("backbones")
    return lambda name: root / name if (root / name).exists() else make_backbone(root / name, name)


@pytest.fixture(scope="session")
def backbone(backbone_of):
    return backbone_of("llama")


@pytest.fixture(scope="session")
def adapter(tmp_path_factory, backbone):
    from tests.tiny import make_adapter

    return make_adapter(tmp_path_factory.mktemp("adapter"), backbone)


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    from tests.tiny import PAIRS

    path = tmp_path_factory.mktemp("data") / "pairs.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS), encoding="utf-8")
    return path


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than a tiny run. tests/cli/test_train.py checks it."""
    monkeypatch.setattr("lora_rm.training.outputs.write_training_report", lambda *arguments: None)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `lora-rm` in this process."""
    from lora_rm.cli.app import main

    def run(*arguments, stdin=None):
        logger = logging.getLogger("lora_rm")
        state = list(logger.handlers), logger.level, logger.propagate
        monkeypatch.setattr(sys, "argv", ["lora-rm", *map(str, arguments)])
        if stdin is not None:
            data = stdin.encode() if isinstance(stdin, str) else stdin
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), "utf-8"))
        capsys.readouterr()
        code = 0
        try:
            main()
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            logger.handlers, logger.propagate = state[0], state[2]
            logger.setLevel(state[1])
        output = capsys.readouterr()
        return SimpleNamespace(code=code, out=output.out, err=output.err)

    return run
