"""The server names its model, and takes another from the same folder without losing a request."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import lora_rm
from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.serving.served import Served
from tests.serving.live import close, serving
from tests.tiny import make_adapter

pytestmark = pytest.mark.slow
BODY = {"prompt": "Name a fruit.", "responses": ["An apple.", "No."]}


@pytest.fixture(scope="module")
def newer(backbone, tmp_path_factory):
    folder = make_adapter(tmp_path_factory.mktemp("newer"), backbone, seed=1)
    write_manifest(folder, read_manifest(folder).model_copy(update={"reward_mean": -30.0, "reward_std": 4.0}))
    return folder


@pytest.fixture
def folder(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "private/support/adapter").parent


def served(folder, **options):
    return Served(lambda changes: lora_rm.load(folder, settings=changes), [str(folder)], **options)


def test_each_reply_under_load_is_from_the_model_that_it_names(folder, newer):
    with serving(served(folder)) as client, ThreadPoolExecutor(8) as pool:
        old = client.get("/health").json()["model"]
        assert re.fullmatch("support@[0-9a-f]{8}", old)
        first, reward = (
            client.post("/v1/score", json=BODY).json(),
            lora_rm.reward_function(str(client.base_url)),
        )
        assert first["model"] == old
        shutil.copytree(newer, folder / "adapter", dirs_exist_ok=True)

        def ask(number):
            if number == 20:
                client.reload()
            return client.post("/v1/score", json=BODY).json()

        replies = list(pool.map(ask, range(60)))
        health = client.get("/health").json()
        wanted = {old: first["rewards"], health["model"]: lora_rm.load(newer).score(**BODY)}
        assert {reply["model"] for reply in replies} == set(wanted) != {old}
        assert all(reply["rewards"] == close(wanted[reply["model"]]) for reply in replies)
        for route, key in (
            ("/get_reward", "query"),
            ("/v1/score/evaluation", "messages"),
            ("/pooling", "input"),
        ):
            assert client.post(route, json={key: ["Hi"]}).json()["model"] == health["model"]
        assert reward(["Hi"], ["\ud83d"]) == [health["lowest_reward"]] == [-70]


@pytest.mark.parametrize("fault", ["damaged", "gone", "nothing to normalise by"])
def test_the_old_model_stays_if_the_new_one_fails(folder, fault, caplog):
    with serving(served(folder, normalize=True)) as client:
        before, adapter = client.post("/v1/score", json=BODY).json(), folder / "adapter"
        if fault == "damaged":
            (adapter / "adapter_model.safetensors").write_bytes(b"half")
        elif fault == "gone":
            shutil.rmtree(adapter)
        else:
            write_manifest(adapter, read_manifest(adapter).model_copy(update={"reward_mean": None}))
        client.reload()
        assert client.post("/v1/score", json=BODY).json() == before
        health = client.get("/health")
        assert (health.json()["model"], health.json()["reload_failed"]) == (before["model"], True)
        assert "private" not in health.text
    assert "Loading failed" in caplog.text


@pytest.mark.gpu(capability="8.6", gib=2, simulated=True)
def test_a_full_card_never_holds_the_blocks_of_two_models(folder, newer, monkeypatch):
    monkeypatch.setattr("lora_rm.model.allocator._LEFT_BEHIND", 0)
    model, stages = served(folder), []
    load, one = model.load, torch.cuda.memory_allocated()

    def watched(changes):
        scorer = load(changes)
        stages.append((scorer.models[0].config.model.host_blocks, torch.cuda.memory_allocated()))
        return scorer

    model.load = watched
    shutil.copytree(newer, folder / "adapter", dirs_exist_ok=True)
    model.reload()
    assert [blocks for blocks, _ in stages] == [4, 0]
    assert max(held for _, held in stages) < 1.8 * one
    assert torch.cuda.memory_allocated() == pytest.approx(one, rel=0.05)
    wanted = lora_rm.load(newer, device="cpu").score(**BODY)
    assert model.scorer.score(**BODY) == pytest.approx(wanted, abs=0.02)
