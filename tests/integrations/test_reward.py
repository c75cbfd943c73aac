"""The reward function, in process and through a server, and the entry points built on it."""

import json
import math
import pickle
import re
import runpy
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.errors import ConfigError, DataError, LoraRMError, ModelError
from lora_rm.integrations import client as client_module
from lora_rm.integrations import openrlhf, shared, verl
from lora_rm.integrations.reward import reward_function
from lora_rm.records import Conversation, as_messages
from lora_rm.scoring.scorer import Scorer, load
from lora_rm.serving import server
from tests.serving.live import close, paused, serving, wait_until
from tests.tiny import CHAT_TEMPLATE, make_adapter

PROMPTS = ["Name a fruit.", "Say hello.", "Name a fruit.", "Name a fruit."]
COMPLETIONS = ["An apple.", "Hello there.", "No.", ""]
LONG = "very long " * 300


@pytest.fixture(scope="module")
def scorer(adapter):
    return load(adapter, settings={"data.max_length": 128})


@pytest.fixture(scope="module")
def expected(scorer):
    return [scorer.score(prompt, [text])[0] for prompt, text in zip(PROMPTS, COMPLETIONS, strict=True)]


@pytest.fixture(scope="module")
def url(scorer):
    with serving(scorer, responses=2, body_bytes=5000) as client:
        yield str(client.base_url)


@pytest.fixture(params=["scorer", "url"])
def model(request):
    return request.getfixturevalue(request.param)


def test_strings_and_messages_get_the_rewards_of_score(model, expected):
    reward = reward_function(model)
    assert not isinstance(reward, torch.nn.Module)
    assert reward(PROMPTS, COMPLETIONS, completion_ids=[[1]] * 4, trainer_state=None) == close(expected)
    prompts = [as_messages(text, "user") for text in PROMPTS]
    completions = [as_messages(text, "assistant") for text in COMPLETIONS]
    assert reward(prompts=prompts, completions=completions, tools=[None] * 4) == close(expected)
    assert reward([], []) == []
    assert reward.counts["completions"] == 8


def test_normalize(model, expected):
    assert reward_function(model, normalize=True)(PROMPTS, COMPLETIONS) == close(
        (np.array(expected) - 0.25) / 0.5
    )


def test_clip(scorer, expected):
    low, high = sorted(expected)[1:3]
    assert reward_function(scorer, clip=(low, high))(PROMPTS, COMPLETIONS) == close(
        np.clip(expected, low, high)
    )
    assert {abs(value) for value in reward_function(scorer, clip=1e-6)(PROMPTS, COMPLETIONS)} == {1e-6}


def rendered(scorer, prompt, text):
    return scorer.encoder.render(Conversation(as_messages(prompt, "user"), as_messages(text, "assistant")))


def test_a_cut_completion_gets_the_lowest_reward_in_any_call(model, scorer, expected, caplog):
    prompts, completions = [*PROMPTS, "Go on.", "Go on."], [*COMPLETIONS, LONG, LONG]
    lowest = math.floor(min(0.25, scorer.probe_values().min()) - 10)
    reward, logged = reward_function(model), {}
    for _ in range(2):
        rewards = reward(prompts, completions, log_metric=logged.__setitem__)
        assert rewards == close([*expected, lowest, lowest])
    assert (reward.counts["truncated"], reward.counts["response_cut"]) == (4, 4)
    assert logged["rewards/lora_rm/truncated"] == pytest.approx(1 / 3)
    assert caplog.text.count("counts[") == 1

    text = rendered(scorer, "Go on.", LONG)
    assert reward(["Go on."], [LONG]) == reward.rendered([text], ["Go on."]) == [lowest]
    assert reward_function(model, normalize=True)(["Go on."], [LONG])[0] <= -10
    assert reward_function(model, clip=99)(prompts, completions)[3:5] == close([expected[3], -99])

    lenient, cut = reward_function(model, overlong="cut"), scorer.score("Go on.", [LONG])
    assert lenient(["Go on."], [LONG]) == close(cut)
    assert lenient.rendered([text], ["Go on."]) == close(cut)
    with pytest.raises(DataError, match=r"Completion 4 .* \(2 of 6"):
        reward_function(model, overlong="error")(prompts, completions)


def test_a_long_prompt_costs_a_completion_nothing(model, scorer):
    reward = reward_function(model)
    assert reward([LONG] * 2, ["Yes.", "No."]) == close(scorer.score(LONG, ["Yes.", "No."]))
    assert (reward.counts["truncated"], reward.counts["response_cut"]) == (2, 0)


def test_no_reward_is_below_that_of_a_cut_completion(scorer, monkeypatch):
    reward, values = reward_function(scorer), scorer.models[0].head.readout.values
    monkeypatch.setattr(type(scorer.readout), "values", lambda _, outputs: values(outputs) - 1000)
    assert reward(["Hi"], ["No."]) == reward(["Hi"], [LONG])


def test_the_lowest_reward_follows_the_models_scale(backbone, tmp_path):
    folder = make_adapter(tmp_path / "rm", backbone)
    write_manifest(folder, read_manifest(folder).model_copy(update={"reward_mean": -30.0, "reward_std": 4.0}))
    assert load(folder).lowest_reward(normalize=False) == -70


def test_a_completion_that_the_template_refuses_gets_the_lowest_reward(backbone, tmp_path, caplog):
    (template := tmp_path / "picky.jinja").write_text(
        "{% for m in messages if 'taboo' in m.content %}{{ raise_exception('Not that word') }}{% endfor %}"
        + CHAT_TEMPLATE,
        encoding="utf-8",
    )
    picky = load(make_adapter(tmp_path / "rm", backbone, **{"model.chat_template": str(template)}))
    yes, no = picky.score("Hi", ["Yes.", "No."])
    with serving(picky) as client:
        for model in (picky, str(client.base_url)):
            reward, logged, lowest = reward_function(model), {}, picky.lowest_reward(normalize=False)
            rewards = reward(["Hi"] * 4, ["Yes.", "taboo", "No.", "\ud83d"], log_metric=logged.__setitem__)
            assert rewards == close([yes, lowest, no, lowest])
            assert reward(["Hi"], ["taboo"]) == [lowest]
            assert (reward.counts["refused"], reward.counts["completions"]) == (3, 5)
            assert logged["rewards/lora_rm/refused"] == 0.5
            with pytest.raises(DataError, match="Not that word"):
                reward(["A taboo prompt"] * 2, ["Yes.", "No."])
    assert caplog.text.count("counts['refused']") == 2


def test_a_pickled_copy_gives_the_same_rewards(model):
    reward = reward_function(model, normalize=True)
    stored = pickle.dumps(reward)
    assert len(stored) < 2000
    arguments = [*PROMPTS, "Go on."], [*COMPLETIONS, LONG]
    assert pickle.loads(stored)(*arguments) == close(reward(*arguments))


def test_a_copy_finds_its_model_from_another_folder_and_refuses_a_new_one(backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(make_adapter(tmp_path / "adapter", backbone).parent)
    reward = reward_function("adapter")
    stored = pickle.dumps(reward)
    monkeypatch.chdir(backbone)
    assert pickle.loads(stored)(PROMPTS, COMPLETIONS) == close(reward(PROMPTS, COMPLETIONS))
    (tmp_path / "adapter").rename(tmp_path / "before")
    make_adapter(tmp_path / "adapter", backbone, **{"lora.rank": 3})
    with pytest.raises(ModelError, match="replaced"):
        pickle.loads(stored)(PROMPTS, COMPLETIONS)


def test_a_rendered_text_that_cannot_be_read_gets_the_lowest_reward(scorer):
    reward = reward_function(scorer, clip=50)
    text = scorer.encoder.render(Conversation(as_messages("Hi", "user"), as_messages("Hello", "assistant")))
    prompt = text.partition("Hello")[0]
    found = reward.rendered([text, f"{prompt}ab\ud83d"], [prompt, prompt])
    assert found == close([scorer.score("Hi", ["Hello"])[0], -50])
    assert reward.counts["refused"] == 1


def test_a_model_that_has_no_folder_says_why_it_does_not_pickle(scorer):
    with pytest.raises(pickle.PicklingError, match="save_pretrained"):
        pickle.dumps(reward_function(Scorer.of(scorer.models[0])))


def test_threads_that_share_a_scorer_tokenize_one_at_a_time(scorer, expected, monkeypatch):
    encode, both_inside = scorer.encoder.encode, threading.Barrier(2, timeout=0.5)

    def waiting_for_another(*arguments):
        with pytest.raises(threading.BrokenBarrierError):
            both_inside.wait()
        return encode(*arguments)

    monkeypatch.setattr(scorer.encoder, "encode", waiting_for_another)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda prompt, text: scorer.score(prompt, [text])[0], PROMPTS, COMPLETIONS)
    assert list(found) == close(expected)


def test_text_that_the_template_drops_is_reported(backbone, tmp_path, caplog):
    template = tmp_path / "thinking.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] }}"
        "{{ eos_token }}{% endfor %}",
        encoding="utf-8",
    )
    reward = reward_function(
        make_adapter(tmp_path / "rm", backbone, **{"model.chat_template": str(template)})
    )
    plain, thinking = reward(["Hi"] * 2, ["Hello.", "<think>Anything at all.</think>Hello."])
    assert plain == close(thinking)
    assert reward.counts["hidden_text"] == 1
    assert re.search("template.*<think>", caplog.text)


def test_an_ensemble_gives_its_mean_or_its_worst_case(adapter, backbone, expected, tmp_path):
    other = make_adapter(tmp_path / "other", backbone, seed=1)
    members = np.array([expected, reward_function(other)(PROMPTS, COMPLETIONS)])
    ensemble = load([adapter, other])
    with serving(ensemble) as client:
        for model in (ensemble, str(client.base_url)):
            assert reward_function(model)(PROMPTS, COMPLETIONS) == close(members.mean(0))
            assert reward_function(model, worst_case=True)(PROMPTS, COMPLETIONS) == close(members.min(0))
        reply = client.post("/v1/score", json={"prompt": PROMPTS[0], "responses": COMPLETIONS[:1]}).json()
        assert reply["reward_deviation"] == close(members.std(0)[:1])
    with serving(ensemble, worst_case=True) as client:
        assert reward_function(str(client.base_url))(PROMPTS, COMPLETIONS) == close(members.min(0))


@pytest.mark.parametrize(
    "options",
    [
        {"clip": 0},
        {"clip": (2, 1)},
        {"clip": "15"},
        {"overlong": "drop"},
        {"worst_case": True},
        {"device": "cpu"},
    ],
)
def test_wrong_options_are_refused_at_once(scorer, options):
    with pytest.raises(ConfigError):
        reward_function(scorer, **options)


def test_lists_of_unequal_length_are_refused(scorer):
    with pytest.raises(DataError, match=r"prompt.*each completion"):
        reward_function(scorer)(["Hi"], ["a", "b"])


def test_the_client_needs_no_torch(url, expected):
    program = (
        "import json, sys; sys.modules['torch'] = sys.modules['transformers'] = None; import lora_rm\n"
        f"print(json.dumps(lora_rm.reward_function({url!r})({PROMPTS!r}, {COMPLETIONS!r})))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == close(expected)


def test_the_client_sends_the_key_and_waits_out_a_full_queue(scorer, expected, monkeypatch):
    monkeypatch.setattr(client_module, "_RETRY_SECONDS", (0.05,) * 2000)
    with serving(scorer, key="sesame", queue=1) as client, ThreadPoolExecutor(1) as pool:
        monkeypatch.setenv("LORA_RM_API_KEY", "wrong")
        with pytest.raises(ConfigError, match="401"):
            reward_function(str(client.base_url))(PROMPTS, COMPLETIONS)
        monkeypatch.setenv("LORA_RM_API_KEY", "sesame")
        with paused(scorer, monkeypatch):
            rewards = pool.submit(reward_function(str(client.base_url)), PROMPTS, COMPLETIONS)
            wait_until(lambda: 'status="429"' in client.get("/metrics", auth=("", "sesame")).text)
        assert rewards.result() == close(expected)


def test_a_server_that_is_gone_is_found_before_training():
    with server.bind("127.0.0.1", 0, allow_remote=False) as listener:
        url = server.url_of(listener).replace("://", "://user:sesame@")
    with pytest.raises(LoraRMError, match=r"answer.*http://127") as caught:
        reward_function(url)
    assert "sesame" not in str(caught.value)


@pytest.fixture
def fresh(monkeypatch):
    monkeypatch.setattr(shared, "_loaded", {})
    monkeypatch.delenv("LORA_RM_MODEL", raising=False)
    monkeypatch.delenv("LORA_RM_REWARD_OPTIONS", raising=False)


def test_verl_calls_from_many_threads_load_one_model(fresh, adapter, expected):
    def call(prompt, text):
        info = {"prompt": np.array(as_messages(prompt, "user")), "num_turns": None}
        return verl.compute_score(
            data_source="d", solution_str=text, ground_truth="", extra_info=info, model=str(adapter),
            reward_router_address=None,
        )  # fmt: skip

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, PROMPTS, COMPLETIONS)) == close(expected)
    assert len(shared._loaded) == 1


@pytest.mark.parametrize("overlong", ["lowest", "cut"])
def test_the_routes_of_rl_toolkits_do_not_let_unread_text_pay(scorer, overlong):
    text, [cut] = rendered(scorer, "Hi", LONG), scorer.score("Hi", [LONG])
    wanted = close([scorer.lowest_reward(normalize=False) if overlong == "lowest" else cut])
    with serving(scorer, overlong=overlong) as client:
        assert client.post("/get_reward", json={"query": [text]}).json()["rewards"] == wanted
        assert client.post("/v1/score/evaluation", json={"messages": [text]}).json()["scores"] == wanted
        reply = client.post("/classify", json={"input": text, "use_activation": False}).json()
        assert reply["data"][0]["probs"] == wanted
        reply = client.post("/v1/score", json={"prompt": "Hi", "responses": [LONG]}).json()
        assert (reply["rewards"], reply["response_cut"]) == (close([cut]), [True])


def test_verl_gives_a_cut_completion_the_lowest_reward(fresh, url, scorer):
    reward = verl.compute_score("d", LONG, "", {"prompt": "Hi"}, model=url)
    assert reward == scorer.lowest_reward(normalize=False)


def test_verl_mistakes_are_named(fresh):
    with pytest.raises(DataError, match=r"extra_info\['prompt'\]"):
        verl.compute_score("d", "a", "", {"index": 0})
    for options, hint in [
        ({}, "LORA_RM_MODEL"),
        ({"normalise": True}, "Did you mean 'normalize'"),
    ]:
        with pytest.raises(ConfigError, match=hint):
            verl.compute_score("d", "a", "", {"question": "q"}, **options)


@pytest.mark.parametrize("name", ["adapter", "url"])
def test_openrlhf_loads_the_entry_point_by_path(fresh, name, request, scorer, expected, monkeypatch):
    monkeypatch.setenv("LORA_RM_MODEL", str(request.getfixturevalue(name)))
    monkeypatch.setenv("LORA_RM_REWARD_OPTIONS", json.dumps({"clip": [-99, sorted(expected)[2]]}))
    queries = [rendered(scorer, prompt, text) for prompt, text in zip(PROMPTS, COMPLETIONS, strict=True)]
    reply = runpy.run_path(openrlhf.__file__)["reward_func"](queries, PROMPTS, [None] * 4)
    assert reply["rewards"].tolist() == close(np.minimum(expected, sorted(expected)[2]))
