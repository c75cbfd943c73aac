"""A judge on loopback that speaks OpenAI's chat completions, with whatever faults a test gives it."""

import json
import math
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

MODEL = "big-1"


def completion(text, *, odds=None, finish_reason="stop", **message):
    """`odds` are those of the tokens that could have been the last word."""
    choice = {"index": 0, "finish_reason": finish_reason, "logprobs": None}
    choice["message"] = {"role": "assistant", "content": text, "refusal": None, **message}
    if odds:
        rivals = [{"token": token, "logprob": math.log(p), "bytes": None} for token, p in odds.items()]
        own = {token.strip(): rival for token, rival in zip(odds, rivals, strict=True)}
        pieces = re.findall(r"\w+|<\|\w+\|>|\W", f"{text}<|im_end|>")
        tokens = [
            own.get(each, {"token": each, "logprob": 0.0}) | {"top_logprobs": rivals} for each in pieces
        ]
        choice["logprobs"] = {"content": tokens, "refusal": None}
    usage = {"prompt_tokens": 90, "completion_tokens": 10, "total_tokens": 100}
    return {"id": "1", "object": "chat.completion", "model": MODEL, "choices": [choice], "usage": usage}


def error(status, message="No.", **headers):
    body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
    return status, body, headers


def by_merit(call):
    """The more often a response says `fine`, the better it is."""
    merits = [text.count("fine") for text in call.responses]
    if len(merits) == 1:
        return f"I read it.\n{'Yes' if merits[0] else 'No'}"
    return f"I read both.\n{'Tie' if merits[0] == merits[1] else 'AB'[merits[0] < merits[1]]}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.judge.headers.append(dict(self.headers))
        self._send(200, {"object": "list", "data": [{"id": MODEL, "object": "model"}]}, {})

    def do_POST(self):
        judge, body = self.server.judge, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"]
        mark = re.search(r"tags that end in (\w+)", text)[1]
        texts = dict(re.findall(rf"(?s)<([\w-]+)-{mark}>\n(.*?)\n</\1-{mark}>", text))
        responses = [each for tag, each in texts.items() if tag.startswith("response")]
        call = SimpleNamespace(body=body, text=text, mark=mark, prompt=texts["prompt"], responses=responses)
        judge.calls.append(call)
        judge.headers.append(dict(self.headers))
        if self.path != "/v1/chat/completions" or body["model"] != MODEL:
            reply = error(404, "The model does not exist.")
        else:
            reply = judge.reply(call)
        reply = completion(reply) if isinstance(reply, str) else reply
        self._send(*(reply if isinstance(reply, tuple) else (200, reply, {})))

    def _send(self, status, body, headers):
        content = json.dumps(body).encode()
        with suppress(OSError):  # The caller was killed.
            self.send_response(status)
            for name, value in {"Content_Type": "application/json", **headers}.items():
                self.send_header(name.replace("_", "-"), value)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(reply=by_merit):
    """`reply` takes a call, and gives a text, a `completion` or an `error`."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/v1"
        server.judge = SimpleNamespace(url=url, reply=reply, calls=[], headers=[])
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.judge
        finally:
            server.shutdown()
