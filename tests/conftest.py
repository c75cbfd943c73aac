import io
import json
import logging
import os
import signal
import sys
import tempfile
from types import SimpleNamespace

import pytest

_cache = tempfile.TemporaryDirectory(prefix="lora-rm-tests-", ignore_cleanup_errors=True)
os.environ["LORA_RM_CACHE"] = _cache.name
# Tiny models gain nothing from threads, and test processes run side by side.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(autouse=True)
def _environment(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        if not pytest.importorskip("torch").cuda.is_available():
            pytest.skip("needs a CUDA device")
        monkeypatch.setenv("LORA_RM_DEVICE", "cuda")
    if request.node.get_closest_marker("hub"):
        request.getfixturevalue("_hub")


@pytest.fixture(scope="session", autouse=True)
def _cpu_by_default():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LORA_RM_DEVICE", "cpu")
        patch.delenv("LORA_RM_DTYPE", raising=False)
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
