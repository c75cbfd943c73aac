"""A client for `lora-rm serve`. It needs no torch."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx

from lora_rm.errors import ConfigError, DataError, LoraRMError
from lora_rm.records import Conversation, digest
from lora_rm.scoring.results import API_KEY_VARIABLE, Score, from_columns
from lora_rm.text.rendering import Rendered

_CONNECTIONS = 16
# About a minute in all: enough for a full queue to empty or a server to restart.
_RETRY_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15, 30)
_RETRY_STATUSES = (429, 502, 503, 504)
_TIMEOUT = httpx.Timeout(600, connect=10, pool=None)


class Client:
    """Scores through a server. The key, if the server wants one, comes from `LORA_RM_API_KEY`."""

    def __init__(self, url: str, *, normalize: bool = False) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise ConfigError(f"The server's URL is wrong: {error}. Use http://HOST:PORT.") from None
        key = os.environ.get(API_KEY_VARIABLE, "").strip()
        self._name = str(address.copy_with(username=None, password=None))
        self._url, self._normalize = url, normalize
        self._http = httpx.Client(
            base_url=address,
            headers={b"Authorization": b"Bearer " + key.encode()} if key else None,
            timeout=_TIMEOUT,
            # A proxy from the environment cannot reach this machine's loopback.
            trust_env=address.host not in ("localhost", "127.0.0.1", "::1"),
        )
        self._ask_health(retries=())  # So that a wrong address is found before training starts.

    def _ask_health(self, retries: Sequence[float]) -> None:
        health = self._request("GET", "/health", retries=retries)
        if "model" not in health:
            raise ConfigError(
                f"{self._name} is not a server of this lora_rm release. Start one with `lora-rm serve MODEL`."
            )
        self._max_responses: int = health["max_responses"]
        self._model: str = health["model"]
        self.members: int = health["members"]
        self.lowest: float = health["lowest_normalized_reward" if self._normalize else "lowest_reward"]
        if self.lowest is None:
            raise ConfigError(
                f"The model at {self._name} has no stored reward mean and deviation. Leave normalize out."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens its own connections."""
        return partial(Client, normalize=self._normalize), (self._url,)

    def score(self, conversations: Sequence[Conversation]) -> list[Score]:
        """Send one request for each prompt, several at a time, so that the server can batch them."""
        groups: dict[int, list[int]] = {}
        previous, key = None, 0
        for index, conversation in enumerate(conversations):
            if (context := [conversation.prompt, conversation.template_kwargs]) != previous:
                previous, key = context, digest(context)
            groups.setdefault(key, []).append(index)

        def send(indices: list[int]) -> list[Score]:
            first = conversations[indices[0]]
            shared: dict[str, Any] = {
                "prompt": first.prompt,
                "chat_template_kwargs": dict(first.template_kwargs),
            }
            shared["for_policy"] = True
            return self._post("/v1/score", shared, responses=[conversations[i].response for i in indices])

        scores: dict[int, Score] = {}
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            for indices, group in zip(groups.values(), pool.map(send, groups.values()), strict=True):
                scores.update(zip(indices, group, strict=True))
        return [scores[index] for index in range(len(conversations))]

    def score_rendered(self, texts: Sequence[Rendered]) -> list[Score]:
        queries, prompts = [each.text for each in texts], [each.prompt for each in texts]
        # The reward function applies its own `overlong`.
        return self._post("/get_reward", {"overlong": "cut"}, query=queries, prompts=prompts) if texts else []

    def _post(self, route: str, shared: dict[str, Any], **columns: list[Any]) -> list[Score]:
        """`columns` have an entry for each response, and are halved until a request fits."""
        count = len(next(iter(columns.values())))
        if count <= self._max_responses:
            try:
                body = {**shared, **columns, "normalize": self._normalize}
                reply = self._request("POST", route, body, _RETRY_SECONDS)
                if reply["model"] != self._model:  # The server has loaded another, with its own floor.
                    self._ask_health(_RETRY_SECONDS)
                return from_columns(reply)
            except _TooLargeError:
                if count == 1:
                    raise
        return [
            score
            for half in (slice(count // 2), slice(count // 2, None))
            for score in self._post(route, shared, **{name: items[half] for name, items in columns.items()})
        ]

    def _request(
        self, method: str, route: str, body: object = None, retries: Sequence[float] = ()
    ) -> dict[str, Any]:
        content = None if body is None else json.dumps(body)
        for wait in (*retries, None):
            try:
                response = self._http.request(
                    method, route, content=content, headers={"Content-Type": "application/json"}
                )
            except httpx.TransportError as error:
                if wait is None or isinstance(error, httpx.ReadTimeout):
                    raise LoraRMError(
                        f"No answer from {self._name}: {error!r}. Is `lora-rm serve` running there?"
                    ) from error
            else:
                if wait is None or response.status_code not in _RETRY_STATUSES:
                    break
            time.sleep(wait)
        return self._read(response)

    def _read(self, response: httpx.Response) -> dict[str, Any]:
        try:
            reply = response.json()
        except ValueError:
            reply = None
        if response.is_success and isinstance(reply, dict):
            return reply
        detail = reply.get("detail") if isinstance(reply, dict) else repr(response.text[:200])
        kinds = {401: ConfigError, 404: ConfigError, 413: _TooLargeError, 422: DataError}
        raise kinds.get(response.status_code, LoraRMError)(
            f"{self._name} answered {response.url.path} with {response.status_code}: {detail}"
        )


class _TooLargeError(DataError):
    pass
