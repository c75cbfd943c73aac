"""Every route of the real server, against `lora-rm score`."""

import http.client
import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from lora_rm.records import Conversation, as_messages
from lora_rm.scoring.scorer import load
from lora_rm.serving import gate, server
from tests.serving.live import close, metric, paused, serving, wait_until

PROMPT = "What is the capital of Peru?"
RESPONSES = ["Lima is the capital.", "I will not say.", "No."]
BODY = {"prompt": PROMPT, "responses": RESPONSES}


@pytest.fixture(scope="module")
def scorer(adapter):
    return load(adapter, settings={"data.max_length": 128})


@pytest.fixture(scope="module")
def client(scorer):
    with serving(scorer) as client:
        yield client


@pytest.fixture(scope="module")
def expected(scorer):
    rewards = scorer.score(PROMPT, RESPONSES)
    assert min(abs(a - b) for a, b in zip(rewards, rewards[1:] + rewards[:1], strict=True)) > 1e-3
    return rewards


@pytest.fixture(scope="module")
def rendered(scorer):
    prompt = as_messages(PROMPT, "user")
    return [scorer.encoder.render(Conversation(prompt, as_messages(text, "assistant"))) for text in RESPONSES]


def test_every_route_agrees_with_the_score_command(client, rendered, adapter, cli):
    rewards = close(json.loads(cli("score", adapter, "--data", "-", stdin=json.dumps(BODY)).out)["rewards"])

    native = client.post("/v1/score", json=BODY).json()
    assert (native["rewards"], native["truncated"]) == (rewards, [False] * 3)
    openrlhf = client.post("/get_reward", json={"query": rendered, "prompts": [""] * 3, "labels": [None] * 3})
    assert openrlhf.json()["rewards"] == openrlhf.json()["scores"] == rewards
    factory = client.post("/v1/score/evaluation", json={"model": "model", "messages": rendered})
    assert factory.json()["scores"] == rewards
    for route, field in (("/classify", "probs"), ("/pooling", "data")):
        for switch in ("use_activation", "activation"):
            data = client.post(route, json={"model": "m", "input": rendered, switch: False}).json()["data"]
            assert [item[field][0] for item in data] == rewards
            assert [item["index"] for item in data] == [0, 1, 2]


def test_vllm_routes_apply_the_sigmoid_by_default_and_take_messages(client, expected):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": PROMPT}]},
        {"role": "assistant", "content": RESPONSES[0]},
    ]
    reply = client.post("/classify", json={"messages": messages}).json()
    assert reply["data"][0]["probs"] == close([1 / (1 + math.exp(-expected[0]))])
    assert reply["usage"]["prompt_tokens"] > 0


def test_rendered_text_is_scored_alike_in_the_forms_that_trainers_send(client, scorer, rendered, expected):
    tokenizer = scorer.encoder.tokenizer
    as_generated = rendered[0].rstrip("\n")
    texts = [
        as_generated,
        as_generated[: as_generated.rindex(RESPONSES[0]) + len(RESPONSES[0])],  # It ran out of tokens.
        rendered[0].removeprefix(tokenizer.bos_token or ""),  # verl strips the first token.
    ]
    assert client.post("/get_reward", json={"query": texts}).json()["rewards"] == close([expected[0]] * 3)


def test_a_foreign_template_is_reported_once_and_text_is_never_logged(scorer, rendered, caplog):
    with serving(scorer) as client:
        client.post("/get_reward", json={"query": rendered})
        assert "chat template" not in caplog.text
        for _ in range(2):
            assert client.post("/get_reward", json={"query": ["[INST] secret [/INST] ok"]}).status_code == 200
    assert caplog.text.count("chat template") == 1
    assert "secret" not in caplog.text


def test_a_request_or_the_server_can_normalize(client, scorer, rendered, expected):
    normalized = close([(value - 0.25) / 0.5 for value in expected])
    assert client.post("/v1/score", json={**BODY, "normalize": True}).json()["rewards"] == normalized
    with serving(scorer, normalize=True) as other:
        assert other.post("/v1/score/evaluation", json={"messages": rendered}).json()["scores"] == normalized


def test_an_overlong_response_is_flagged(client):
    reply = client.post("/v1/score", json={"prompt": "Hi", "responses": ["No.", "very long " * 300]})
    assert reply.json()["truncated"] == [False, True]


@pytest.mark.parametrize(
    ("route", "body", "hint"),
    [
        ("/v1/score", "{", "JSON"),
        ("/v1/score", '{"prompt": "a"}', "responses"),
        ("/v1/score", '{"prompt": NaN, "responses": ["b"]}', "prompt"),
        ("/v1/score", '{"prompt": "a", "responses": []}', "got 0"),
        ("/v1/score", '{"prompt": "a", "responses": [[]]}', "empty"),
        ("/v1/score", json.dumps({"prompt": "a", "responses": ["b"] * 65}), "1 to 64"),
        ("/v1/score", '{"prompt": [{"role": "user"}], "responses": ["b"]}', "without text"),
        ("/v1/score", json.dumps({**BODY, "normalise": True}), "normalise"),
        ("/v1/score", json.dumps({"prompt": "\ud800", "responses": ["b"]}), "character"),
        ("/get_reward", '{"query": [""]}', "empty"),
        ("/v1/score", json.dumps({**BODY, "chat_template_kwargs": {"chat_template": "x"}}), "chat_template"),
        ("/get_reward", '{"query": [1]}', "query"),
        ("/classify", "{}", "input or messages"),
        ("/classify", '{"input": [1, 2]}', "input"),
        ("/classify", '{"messages": [{"role": "user", "content": "a"}]}', "assistant"),
        ("/pooling", '{"input": "a", "encoding_format": "base64"}', "encoding_format"),
    ],
)
def test_bad_requests_get_422_and_a_reason(client, route, body, hint):
    reply = client.post(route, content=body, headers={"Content-Type": "application/json"})
    assert reply.status_code == 422
    assert hint in reply.json()["detail"]


def test_waiting_requests_share_one_batch_and_a_failing_one_fails_alone(
    scorer, expected, monkeypatch, caplog
):
    original, sizes = scorer.member_values, []

    def fail_on_long(sequences, **options):
        sizes.append(len(sequences))
        if any(sequence.truncated for sequence in sequences):
            raise RuntimeError("secret")
        return original(sequences, **options)

    with serving(scorer) as client, ThreadPoolExecutor(16) as pool:

        def post(response):
            return pool.submit(client.post, "/v1/score", json={"prompt": PROMPT, "responses": [response]})

        monkeypatch.setattr(scorer, "member_values", fail_on_long)
        with paused(scorer, monkeypatch) as held:
            post("first")
            held.wait()
            good, bad = [post(text) for text in RESPONSES * 4], post("very long " * 300)
            wait_until(lambda: metric(client, "queue_length") == 14)
        assert [reply.result().json()["rewards"][0] for reply in good] == close(expected * 4)
        assert bad.result().status_code == 500
        assert sizes[:2] == [1, 13]
        assert metric(client, 'requests_total{status="500"}') == 1
    assert "RuntimeError" in caplog.text
    assert "secret" not in caplog.text


def test_the_work_of_a_client_that_left_is_dropped(scorer, monkeypatch):
    with serving(scorer) as client, ThreadPoolExecutor(1) as pool:
        with paused(scorer, monkeypatch) as held:
            pool.submit(client.post, "/v1/score", json=BODY)
            held.wait()
            with pytest.raises(httpx.ReadTimeout):
                client.post("/v1/score", json=BODY, timeout=httpx.Timeout(60, read=0.2))
            wait_until(lambda: 'status="499"' in client.get("/metrics").text)
        client.post("/v1/score", json=BODY)
        assert metric(client, "responses_total") == 6


def test_a_full_queue_answers_429_while_the_model_is_busy(scorer, monkeypatch):
    with serving(scorer, queue=1) as client, ThreadPoolExecutor(1) as pool:
        with paused(scorer, monkeypatch) as held:
            first = pool.submit(client.post, "/v1/score", json=BODY)
            held.wait()
            refused = client.post("/v1/score", json=BODY)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert client.get("/health").json()["status"] == "ok"
        assert first.result().status_code == 200


def test_queued_bodies_are_bounded_together(scorer, monkeypatch):
    monkeypatch.setattr(gate, "_QUEUED_BODIES", 1)
    body = {**BODY, "prompt": "a" * 600}
    with serving(scorer, body_bytes=1000) as client, ThreadPoolExecutor(1) as pool:
        with paused(scorer, monkeypatch) as held:
            first = pool.submit(client.post, "/v1/score", json=body)
            held.wait()
            refused = client.post("/v1/score", json=body)
            assert (refused.status_code, "--max-body" in refused.json()["detail"]) == (429, True)
        assert first.result().status_code == 200
        wait_until(lambda: metric(client, "queue_length") == 0)
        assert client.post("/v1/score", json=body).status_code == 200


def read_until_dropped(connection):
    # Sooner than uvicorn's own limit on an idle connection.
    connection.settimeout(50)
    return b"".join(iter(lambda: connection.recv(4096), b""))


@pytest.mark.parametrize(
    "earlier",
    [
        None,
        b"",
        b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 9999999\r\n\r\n",
    ],
    ids=["silent", "headers", "second request", "refused body"],
)
def test_a_client_that_stalls_is_dropped(client, monkeypatch, earlier):
    monkeypatch.setattr(server, "_HEADER_SECONDS", 0.3)
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=120) as stalled:
        if earlier:
            stalled.sendall(earlier)
            reply = http.client.HTTPResponse(stalled)
            reply.begin()
            reply.read()
        if earlier is not None:
            stalled.sendall(b"POST /v1/score HTTP/1.1\r\nHos")
        assert read_until_dropped(stalled) == b""


def test_a_client_that_waits_for_the_model_is_not_dropped(scorer, monkeypatch):
    monkeypatch.setattr(server, "_HEADER_SECONDS", 0.3)
    with serving(scorer) as client, ThreadPoolExecutor(1) as pool:
        with paused(scorer, monkeypatch) as held:
            reply = pool.submit(client.post, "/v1/score", json=BODY)
            held.wait()
            # Once a later connection has run out of time, so would this one have.
            with socket.create_connection((client.base_url.host, client.base_url.port)) as silent:
                read_until_dropped(silent)
        assert reply.result().status_code == 200


def test_a_body_that_never_arrives_gets_408_and_frees_its_place(scorer, monkeypatch):
    with serving(scorer, queue=1) as client:
        with (
            monkeypatch.context() as patch,
            socket.create_connection((client.base_url.host, client.base_url.port), timeout=120) as stalled,
        ):
            patch.setattr(gate, "_BODY_SECONDS", 0.05)
            stalled.sendall(b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 10\r\n\r\n{")
            assert read_until_dropped(stalled).startswith(b"HTTP/1.1 408")
        assert client.post("/v1/score", json=BODY).status_code == 200


def test_a_large_body_gets_413_with_or_without_a_stated_length(client):
    assert client.post("/v1/score", content=b" " * (2**20 + 1)).status_code == 413
    assert client.post("/v1/score", content=iter([b" " * 2**19] * 3)).status_code == 413
    turns = [{"role": "user", "content": "a"}] * 2**12
    assert client.post("/v1/score", json={"prompt": turns, "responses": [""] * 64}).status_code == 413
    assert client.post("/v1/score", json=BODY).status_code == 200
    assert metric(client, "queue_length") == 0


def test_the_key_guards_all_but_health_and_docs(scorer):
    with serving(scorer, key="sesame") as client:
        for header in ("", "Bearer sesam", "Bearer", "Basic !", "Basic c2VzYW1l", b"Bearer \xe9"):
            assert client.post("/v1/score", json=BODY, headers={"Authorization": header}).status_code == 401
        assert client.get("/metrics").status_code == 401
        assert client.post("/v1/score", json=BODY, headers={"Authorization": "Bearer sesame"}).is_success
        assert client.post("/v1/score", json=BODY, auth=("anyone", "sesame")).is_success
        assert all(client.get(path).is_success for path in ("/health", "/docs", "/openapi.json"))


@pytest.mark.parametrize("has_prompts", [True, False])
def test_half_a_character_costs_only_its_own_text_the_reward(client, rendered, expected, has_prompts):
    texts = [rendered[0], rendered[1].replace("say", "\ud83d"), rendered[2]]
    prompts = [rendered[0].partition(RESPONSES[0])[0]] * 3 if has_prompts else None
    wanted = close([expected[0], client.get("/health").json()["lowest_reward"], expected[2]])

    def post(route, **body):
        return client.post(
            route, content=json.dumps(body), headers={"Content-Type": "application/json"}
        ).json()

    reply = post("/get_reward", query=texts, prompts=prompts, overlong="cut")
    assert (reply["rewards"], reply["refused"]) == (wanted, [False, True, False])
    assert post("/v1/score/evaluation", messages=texts)["scores"] == wanted
    assert [each["probs"][0] for each in post("/classify", input=texts, activation=False)["data"]] == wanted
