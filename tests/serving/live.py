"""The real server on a free loopback port, in a thread of this process."""

import threading
import time
from contextlib import contextmanager

import httpx
import pytest

from lora_rm.serving import server
from lora_rm.serving.app import create_app
from lora_rm.serving.gate import Limits
from lora_rm.serving.served import Served


@contextmanager
def serving(scorer, *, body_bytes=2**20, responses=64, queue=256, key=None, **options):
    """Yield an HTTP client for the server, whose `reload` does what SIGHUP does. `scorer` may be `Served`."""
    served = scorer if isinstance(scorer, Served) else Served(lambda _: scorer, ["tiny/model"], **options)
    app = create_app(served, Limits(body_bytes, responses, queue), key)
    running = server.make_server(app)
    with server.bind("127.0.0.1", 0, allow_remote=False) as listener:
        url = server.url_of(listener)
        thread = threading.Thread(target=running.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
                client.reload = app.state.service.batcher.reload
                yield client
        finally:
            running.should_exit = True
            thread.join()


def close(values):
    return pytest.approx(values, abs=1e-4)


def metric(client, name):
    lines = dict(line.rsplit(" ", 1) for line in client.get("/metrics").text.splitlines())
    return int(lines[f"lora_rm_{name}"])


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def paused(scorer, monkeypatch):
    """Hold the model in its next pass until the block ends. Yields an event: it is being held."""
    held, released = threading.Event(), threading.Event()
    original = scorer.member_values

    def wait_then_score(*args, **kwargs):
        held.set()
        released.wait()
        return original(*args, **kwargs)

    monkeypatch.setattr(scorer, "member_values", wait_then_score)
    try:
        yield held
    finally:
        released.set()
