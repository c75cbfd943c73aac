"""Calls to the judge. Nothing goes to another address, and no credential but ours goes with them."""

import json
import os
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from lora_rm.errors import ConfigError, LoraRMError, suggest
from lora_rm.labelling.answers import FAILED, Answer, read_answer
from lora_rm.labelling.questions import Question
from lora_rm.records import Conversation, as_messages

KEY = "LORA_RM_JUDGE_KEY"
RETRIES = 6
_LOGPROBS = {"logprobs": True, "top_logprobs": 5}
_OPTIONS: tuple[dict[str, Any], ...] = ({"temperature": 0, **_LOGPROBS}, {"temperature": 0}, _LOGPROBS, {})
"""From the most useful to the plainest. Reasoning models and some servers refuse either one."""
_FAILURES_BEFORE_A_CHECK = 16
_GREETING = Conversation(as_messages("Hello.", "user"), as_messages("Hello.", "assistant"))


def checked_url(url: str) -> str:
    """The error does not repeat it, since it may hold a secret."""
    with suppress(ValueError):
        parts, is_plain = urlsplit(url), url.isprintable() and set(url).isdisjoint("@?#")
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url.rstrip("/").removesuffix("/chat/completions")
    raise ConfigError(f"--judge should be a URL such as http://localhost:8000/v1. A key goes in {KEY}.")


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        try:
            import openai
        except ImportError:
            raise ConfigError("Calling a judge needs the openai package. Run: pip install openai") from None

        self.url, self.model, self.tokens = url, model, 0
        self._options, self._answered, self._patience = _OPTIONS, 0, 1
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{KEY} has a character that no key has. Copy it again.")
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
        """Failures are the rows' own fault, unless a question that is short and harmless fails too."""
        _, answer = self._negotiate(question)
        self._patience = self._patience - 1 if answer.problem == FAILED else _FAILURES_BEFORE_A_CHECK
        if self._patience <= 0:
            self._patience = _FAILURES_BEFORE_A_CHECK
            status, check = self._negotiate(Question(question.guideline, "", [_GREETING]))
            if check.problem == FAILED:
                raise (LoraRMError if status >= 500 else ConfigError)(
                    f"--judge {self.url} does not answer for --judge-model {self.model!r}: {check.reason}. "
                    f"Check both, and the key in {KEY}."
                )
        return answer

    def _negotiate(self, question: Question) -> tuple[int, Answer]:
        """The first options that the endpoint takes hold from then on."""
        for options in self._options:
            status, answer = self._call(question, options)
            if status == 200 or (status not in (400, 422) and "logprobs" not in answer.reason.lower()):
                break
        return status, answer

    def _call(self, question: Question, options: dict[str, Any]) -> tuple[int, Answer]:
        import openai

        body = {"model": self.model, "messages": [{"role": "user", "content": question.message()}], **options}
        answered_before = self._answered
        try:
            # As text, since many servers depart from the client's types.
            text = self.client.post("/chat/completions", body=body, cast_to=str)
        except openai.APIStatusError as error:
            if error.status_code == 429 and self._answered > answered_before:
                return self._call(question, options)  # No quota is spent: other calls took its turns.
            failure = self._explained(error.status_code, error.response.text)
            if isinstance(failure, LoraRMError):
                raise failure from None
            return error.status_code, failure
        except openai.APITimeoutError:
            return 504, Answer(None, "no reply in time. Try a lower --parallel", FAILED)
        except openai.APIConnectionError as error:
            raise LoraRMError(f"--judge {self.url} stopped answering: {error.__cause__ or error}") from None
        try:
            completion = json.loads(text)
            answer = read_answer(completion["choices"][0], question)
            self.tokens += (completion.get("usage") or {}).get("total_tokens") or 0
        except (ValueError, LookupError, TypeError, AttributeError):
            return 200, Answer(None, f"no chat completion, but {self._without_key(text)!r:.200}", FAILED)
        self._options, self._answered = (options,), self._answered + 1
        return 200, Answer(answer.chance, self._without_key(answer.reason), answer.problem)

    def _without_key(self, text: str) -> str:
        # A short key is a local server's placeholder, and may well be a word.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    def _explained(self, status: int, body: str) -> Answer | LoraRMError:
        """An error if the status can be no single row's fault."""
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
        if status in (400, 403, 413, 422) or status >= 500:
            return Answer(None, said, FAILED)
        return LoraRMError(f"--judge {self.url} takes no more calls: {said}")
