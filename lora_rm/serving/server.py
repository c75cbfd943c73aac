"""The socket and the process around the routes."""

import asyncio
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from lora_rm.errors import ConfigError
from lora_rm.scoring.results import API_KEY_VARIABLE

_HEADER_SECONDS = 60


class _Connection(H11Protocol):
    """Drops a client that sends nothing, never ends its headers, or trickles a body that was refused.

    uvicorn has no limit before the first request, and any byte cancels its limit between requests.
    """

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._start_deadline()

    def on_response_complete(self) -> None:
        self._cancel_deadline()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def _start_deadline(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(_HEADER_SECONDS, self._drop_if_stalled)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None

    def _drop_if_stalled(self) -> None:
        # A request under way is waiting for the model, or for its body, which the gate limits.
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()


def read_key() -> str | None:
    return os.environ.get(API_KEY_VARIABLE, "").strip() or None


def bind(host: str, port: int, *, allow_remote: bool) -> socket.socket:
    """Take the address before the model loads, so that a wrong one fails at once."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda item: item[0] != socket.AF_INET)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host {host!r} is not an address: {error}. Try 127.0.0.1.") from None
    if not allow_remote and not ipaddress.ip_address(address[0]).is_loopback:
        raise ConfigError(
            f"--host {host} would let anyone on the network use the model. "
            f"Set {API_KEY_VARIABLE}, or add --allow-unauthenticated."
        )
    try:
        # Early clients wait in the backlog while the model loads.
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Try another --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def make_server(app: ASGIApp) -> uvicorn.Server:
    # No access log: a URL can hold users' text. Idle connections outlast a policy's generation step.
    config = uvicorn.Config(
        app,
        http=_Connection,
        access_log=False,
        log_level="warning",
        timeout_keep_alive=75,
        backlog=socket.SOMAXCONN,
        ws="none",
    )
    return uvicorn.Server(config)


def run(app: ASGIApp, listener: socket.socket, reload: Callable[[], None], ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, answer the requests already taken, and return."""
    server = make_server(app)
    # uvicorn raises the signal again after draining. With its own handler in place, that ends nothing.
    handlers: dict[int, Any] = dict.fromkeys((signal.SIGINT, signal.SIGTERM), server.handle_exit)
    if hasattr(signal, "SIGHUP"):
        handlers[signal.SIGHUP] = lambda *_: reload()
    if threading.current_thread() is not threading.main_thread():
        handlers.clear()
    previous = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        ready()  # Only now, since a script may send a signal as soon as it reads this.
        server.run([listener])
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
