"""Calls to the judge. Nothing goes to another address, and no credential but ours goes with them."""

import json
import os
from typing import Any
from urllib.parse import urlsplit

from lora_rm.errors import ConfigError, LoraRMError, suggest
from lora_rm.labelling.answers import Answer, read_answer
from lora_rm.labelling.questions import Question

KEY = "LORA_RM_JUDGE_KEY"
RETRIES = 6
_LOGPROBS = {"logprobs": True, "top_logprobs": 5}
_OPTIONS: tuple[dict[str, Any], ...] = ({"temperature": 0, **_LOGPROBS}, {"temperature": 0}, _LOGPROBS, {})
"""From the most useful to the plainest. Reasoning models and some servers refuse either one."""
_REFUSALS = (400, 403, 413, 422)


class CallFailed(LoraRMError):
    """The endpoint failed on one question, as on one that is too long. Others may do."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def checked_url(url: str) -> str:
    """The errors do not repeat it, since it may hold a secret."""
    if any(sign in url for sign in "@?#"):
        raise ConfigError(f"--judge takes a URL with no password and no query. Put the key in {KEY}.")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable():
        raise ConfigError("--judge should be the endpoint's URL, such as http://localhost:8000/v1.")
    return url.rstrip("/").removesuffix("/chat/completions")


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        try:
            import openai
        except ImportError:
            raise ConfigError("Calling a judge needs the openai package. Run: pip install openai") from None

        self.url, self.model, self.tokens = url, model, 0
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY} has a character that no key has. Copy it again.")
        self._options = _OPTIONS
        self._models: list[str] = []
        http = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=url.startswith("https"),  # A proxy could read plain HTTP.
            event_hooks={"request": [self._set_headers]},
        )
        self.client = openai.OpenAI(api_key="unused", base_url=url, max_retries=RETRIES, http_client=http)

    def _set_headers(self, request: Any) -> None:
        """The client adds an organisation, a project and any headers at all from OPENAI_* variables."""
        length = request.headers.get("content-length")
        request.headers.clear()
        request.headers.update({"Host": request.url.netloc.decode(), "User-Agent": "lora-rm"})
        if length:
            request.headers.update({"Content-Length": length, "Content-Type": "application/json"})
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def connect(self) -> None:
        """Fail at once if nothing listens. A real call would retry for half a minute."""
        import openai

        try:
            listed = self.client.get("/models", cast_to=str, options={"max_retries": 0, "timeout": 20})
            self._models = [str(each["id"]) for each in json.loads(listed)["data"]]
        except openai.APIConnectionError as error:
            raise ConfigError(f"--judge {self.url} cannot be reached: {error.__cause__ or error}") from None
        except (openai.APIError, LookupError, TypeError, ValueError):
            pass  # Not every endpoint lists its models.

    def ask(self, question: Question) -> Answer:
        """The first options that the endpoint takes hold from then on."""
        *richer, plainest = self._options
        for options in richer:
            try:
                return self._call(question, options)
            except CallFailed as error:
                if error.status not in (400, 422) and "logprobs" not in str(error).lower():
                    raise
        return self._call(question, plainest)

    def _call(self, question: Question, options: dict[str, Any]) -> Answer:
        import openai

        body = {"model": self.model, "messages": [{"role": "user", "content": question.message()}], **options}
        try:
            # As text, since many servers depart from the client's types.
            text = self.client.post("/chat/completions", body=body, cast_to=str)
        except openai.APIStatusError as error:
            raise self._explained(error.status_code, error.response.text) from None
        except openai.APITimeoutError:
            raise CallFailed("no reply in time. Try a lower --parallel", 504) from None
        except openai.APIConnectionError as error:
            raise LoraRMError(f"--judge {self.url} stopped answering: {error.__cause__ or error}") from None
        try:
            completion = json.loads(text)
            answer = read_answer(completion["choices"][0], question)
            self.tokens += (completion.get("usage") or {}).get("total_tokens") or 0
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CallFailed(f"no chat completion, but {self._without_key(text)!r:.200}", 200) from None
        self._options = (options,)
        return Answer(answer.chance, self._without_key(answer.reason), answer.problem)

    def _without_key(self, text: str) -> str:
        # A short key is a local server's placeholder, and may well be a word.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _explained(self, status: int, body: str) -> LoraRMError:
        said = f"{status} {' '.join(self._without_key(body).split()):.300}"
        if status == 401:  # Its message may quote a part of the key.
            fix = f"refused the key in {KEY}" if self._key else f"needs a key. Put it in {KEY}"
            return ConfigError(f"--judge {self.url} {fix}.")
        if 300 <= status < 400:
            return ConfigError(f"--judge {self.url} redirects, which is not followed. Give the final URL.")
        if status in (404, 405):
            near = suggest(self.model, self._models)
            return ConfigError(
                f"--judge {self.url} has no model {self.model!r}, or no /chat/completions ({said}). "
                f"Check --judge-model, and the URL, which mostly ends in /v1.{near}"
            )
        if status in _REFUSALS or status >= 500:
            return CallFailed(said, status)
        return LoraRMError(f"--judge {self.url} takes no more calls: {said}")
