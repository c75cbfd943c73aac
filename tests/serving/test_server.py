"""`lora-rm serve` as a process."""

import asyncio
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import lora_rm
from lora_rm.serving import server
from tests.serving.live import close, metric, serving, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.skipif(os.name != "posix", reason="Windows has no SIGTERM")
def test_sighup_loads_again_and_sigterm_answers_the_queue_and_exits_cleanly(adapter):
    # The model waits for a line on stdin, so that the signal certainly finds requests in the queue.
    program = (
        "import sys; from lora_rm.serving.batcher import Batcher; from lora_rm.cli.app import main\n"
        "work = Batcher._work; Batcher._work = lambda self: (sys.stdin.readline(), work(self)); main()"
    )
    command = [sys.executable, "-c", program, "serve", str(adapter), "--port", "0", "--json"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, encoding="utf-8") as child:
        try:
            url = next(line for line in child.stderr if line.startswith("Serving on")).split()[-1]
            assert json.loads(child.stdout.readline()) == {"url": url}
            assert url.startswith("http://127.0.0.1:")
            with (
                httpx.Client(base_url=url, timeout=120, trust_env=False) as client,
                ThreadPoolExecutor(8) as pool,
            ):
                body = {"prompt": "secret", "responses": ["a", "b"]}
                replies = [pool.submit(client.post, "/v1/score", json=body) for _ in range(8)]
                wait_until(lambda: metric(client, "queue_length") == 8)
                child.send_signal(signal.SIGHUP)
                child.terminate()
                wait_until(lambda: not _accepts(client.base_url.port))
                log = child.communicate("\n", timeout=120)[1]
                assert [len(reply.result().json()["rewards"]) for reply in replies] == [2] * 8
        finally:
            child.kill()
    assert child.returncode == 0
    assert f"Now serving {adapter.name}@" in log
    assert "secret" not in log


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_leaving_loopback_needs_a_key_or_a_flag(cli, monkeypatch):
    monkeypatch.delenv("LORA_RM_API_KEY", raising=False)
    result = cli("serve", "no-such-model", "--host", "0.0.0.0", "--port", "0")
    assert result.code == 2
    assert "--allow-unauthenticated" in result.err


def test_a_taken_port_and_a_wrong_size_are_found_before_the_model_loads(cli):
    with server.bind("127.0.0.1", 0, allow_remote=False) as taken:
        result = cli("serve", "no-such-model", "--port", str(taken.getsockname()[1]))
    assert (result.code, "another --port" in result.err) == (2, True)
    result = cli("serve", "no-such-model", "--max-body", "big")
    assert (result.code, "--max-body 'big'" in result.err) == (2, True)


def test_the_benchmarks_load_loses_nothing_and_gets_the_offline_rewards(adapter):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "benchmark_server.py"))
    requests = script["make_requests"](200, 8, 16, 8)
    with serving(lora_rm.load(adapter)) as client:
        rewards, _ = asyncio.run(script["send_all"](client.base_url.port, requests, 64))
    expected, _ = script["score_offline"](Namespace(model=adapter, settings=[]), requests)
    assert rewards == close(expected) != close(expected[::-1])
