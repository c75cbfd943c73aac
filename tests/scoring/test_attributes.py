"""Attributes, probabilities and ratings, wherever a model is scored."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.special import expit

import lora_rm
from lora_rm.artifacts.readout import Readout, short_names
from lora_rm.integrations.openrlhf import reward_func
from lora_rm.model.loading import load_adapter_weights
from tests.attributes import (
    NAMES,
    OFFSETS,
    OTHER_MIX,
    OTHER_WEIGHTS,
    READOUT,
    SLOPES,
    WEIGHTS,
    column,
    make_adapter,
    peft_outputs,
)
from tests.export.plain import PROMPT, RESPONSES, assert_same, chats
from tests.serving.live import serving
from tests.tiny import make_model
from tests.training.helpers import write_rows

pytestmark = pytest.mark.slow

ROWS = [{"prompt": PROMPT, "response": response} for response in RESPONSES]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, backbone):
    return make_adapter(tmp_path_factory.mktemp("attributes"), backbone)


@pytest.fixture(scope="module")
def scorer(folder):
    return lora_rm.load(folder)


@pytest.fixture(scope="module")
def raw(folder, backbone):
    return peft_outputs(folder, backbone)


def encode(scorer):
    return scorer.encode([lora_rm.Conversation(chat[:1], chat[1:]) for chat in chats()])


def assert_right(rows, raw, normalized=False):
    rewards = (SLOPES * raw) @ WEIGHTS
    assert_same(column(rows, "reward"), (rewards - 0.25) / 0.5 if normalized else rewards)
    assert_same(column(rows, "attributes"), OFFSETS + SLOPES * raw)
    assert_same(column(rows, "probability"), expit(0.4 + 1.3 * rewards))
    assert_same(column(rows, "rating"), 50 + 20 * rewards, 1e-3)
    assert list(rows[0]["attributes"]) == NAMES


@pytest.mark.parametrize("normalize", [False, True])
def test_the_library_gives_values_in_the_units_of_the_labels(scorer, raw, normalize):
    rows = scorer.details(PROMPT, RESPONSES, normalize=normalize)
    assert_right(rows, raw, normalize)
    assert scorer.score(PROMPT, RESPONSES, normalize=normalize) == column(rows, "reward").tolist()
    assert_same(scorer.values(encode(scorer)), np.column_stack([(SLOPES * raw) @ WEIGHTS, raw]))


def test_min_probability_keeps_the_likely_rows_also_when_rewards_are_normalised(cli, folder, scorer, raw):
    probabilities = expit(0.4 + 1.3 * (SLOPES * raw) @ WEIGHTS)
    least = np.sort(probabilities)[:2].mean()
    wanted = [text for text, probability in zip(RESPONSES, probabilities, strict=True) if probability > least]
    kept = lora_rm.score(scorer, ROWS, min_probability=least, normalize=True)
    assert [row["response"] for row in kept] == wanted
    result = cli(
        "score", folder, "--data=-", f"--min-probability={least}", stdin="\n".join(map(json.dumps, ROWS))
    )
    assert [json.loads(line)["response"] for line in result.out.splitlines()] == wanted


def test_a_model_of_pairs_gives_only_a_reward(adapter):
    assert list(lora_rm.load(adapter).details(PROMPT, ["a"])[0]) == ["reward", "truncated"]


def test_score_writes_them_and_keeps_the_users_own_columns(cli, folder, raw, tmp_path):
    rows = [row | {"rating": 4} for row in ROWS[:2]] + [ROWS[2], {"prompt": PROMPT, "responses": RESPONSES}]
    data, output = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "scored.jsonl"
    assert "'predicted_rating'" in cli("score", folder, "--data", data, "--output", output).err
    again = cli("score", folder, "--data", output, "--overwrite-fields").out
    for text in (output.read_text("utf-8"), again):
        *single, several = map(json.loads, text.splitlines())
        assert [row.get("rating") for row in single] == [4, 4, None]
        assert_right([row | {"rating": row["predicted_rating"]} for row in single], raw)
        assert_same([list(each.values()) for each in several["attributes"]], OFFSETS + SLOPES * raw)


@pytest.mark.parametrize("change", [None, "model.mix.wordy=1", "scale"])
def test_the_journal_is_reused_only_for_the_same_readout(cli, folder, tmp_path, change):
    folder = shutil.copytree(folder, tmp_path / "adapter")
    data, output = write_rows(tmp_path / "rows.jsonl", [*ROWS * 6, {"prompt": "a"}]), tmp_path / "out.jsonl"
    assert re.search(r"\b16 rows.*saved", cli("score", folder, "--data", data, "--output", output).err)
    write_rows(data, ROWS * 6)
    settings = [change] if change and "=" in change else []
    if change == "scale":
        stored = json.loads((folder / "lora_rm.json").read_bytes())
        stored["readout"]["scales"][0]["offset"] = 9
        (folder / "lora_rm.json").write_text(json.dumps(stored), encoding="utf-8")
    result = cli("score", folder, "--data", data, "--output", output, *settings)
    assert ("starting over" if change else "Continuing after the 16") in result.err
    rows = list(map(json.loads, output.read_text("utf-8").splitlines()))
    for key in ("reward", "attributes"):
        assert_same(column(rows[:3], key), column(rows[-3:], key))


def test_another_mix_changes_the_reward_and_drops_what_was_fitted_to_the_old_one(folder, raw, caplog):
    scorer = lora_rm.load(folder, settings=OTHER_MIX)
    rows, rewards = scorer.details(PROMPT, RESPONSES), (SLOPES * raw) @ OTHER_WEIGHTS
    assert_same(column(rows, "reward"), rewards)
    assert_same(column(rows, "attributes"), OFFSETS + SLOPES * raw)
    assert list(rows[0]) == ["reward", "truncated", "attributes"]
    assert re.search(r"model\.mix.*mean.*temperature.*probability.*rating", caplog.text)
    assert scorer.compare(PROMPT, *RESPONSES[:2]) == pytest.approx(expit(rewards[0] - rewards[1]), abs=1e-5)
    with pytest.raises(lora_rm.ConfigError, match=r"mean.*model\.mix"):
        scorer.score(PROMPT, RESPONSES, normalize=True)
    same = lora_rm.load(folder, settings={"model.mix": {"helpful": 0.7, "safe": 0.2}})
    assert_right(same.details(PROMPT, RESPONSES, normalize=True), raw, normalized=True)


def test_a_wrong_mix_is_refused(folder, adapter):
    with pytest.raises(lora_rm.ConfigError, match=r"'helpfull'.*helpful, safe, wordy"):
        lora_rm.load(folder, settings={"model.mix.helpfull": 1})
    with pytest.raises(lora_rm.ConfigError, match=r"data\.columns\.attributes"):
        lora_rm.load(adapter, settings=OTHER_MIX)


@pytest.mark.parametrize("settings", [{}, OTHER_MIX])
def test_probes_notice_damage_to_an_output_that_the_reward_leaves_out(folder, tmp_path, settings):
    file = shutil.copytree(folder, tmp_path / "adapter") / "adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    tensors["base_model.model.score.weight"][2] *= -1
    save_file(tensors, file)
    with pytest.raises(lora_rm.ModelError, match=r"reference.*'wordy'"):
        lora_rm.load(file.parent, settings=settings)


def test_a_readout_opens_without_reference_outputs(folder, raw, tmp_path):
    file = shutil.copytree(folder, tmp_path / "adapter") / "lora_rm.json"
    stored = json.loads(file.read_bytes())
    del stored["probes"]["outputs"], stored["probes"]["output_scales"]
    file.write_text(json.dumps(stored | {"format_version": 1}), encoding="utf-8")
    assert_right(lora_rm.load(file.parent).details(PROMPT, RESPONSES), raw)


def test_an_ensemble_averages_what_all_members_have_by_name(folder, backbone, raw, tmp_path, caplog):
    scales = [scale.model_copy(update={"offset": 1.0, "slope": 0.5}) for scale in READOUT.scales[::2]]
    readout = Readout(attributes=["wordy", "helpful"], mix={"wordy": 1, "helpful": 0}, scales=scales)
    other = peft_outputs(make_adapter(tmp_path, backbone, 1, readout), backbone, 2)
    ensemble = lora_rm.load([folder, tmp_path])
    rows, rewards = ensemble.details(PROMPT, RESPONSES), (SLOPES * raw) @ WEIGHTS
    means = np.column_stack([3 + 1.5 * raw[:, 0] + 1 + 0.5 * other[:, 1], raw[:, 2] + other[:, 0]]) / 2
    assert_same(column(rows, "attributes"), means)
    assert_same(column(rows, "probability"), (expit(0.4 + 1.3 * rewards) + expit(1 + other[:, 0] / 2)) / 2)
    assert "rating" not in rows[0]
    assert re.search("member.* safe", caplog.text)
    assert ensemble.readout.attributes == ["helpful", "wordy"]
    assert_same([3, 0] + [1.5, 1] * ensemble.values(encode(ensemble))[:, 1:], means)


def test_the_server_and_the_reward_function_give_and_log_them(scorer, raw):
    prompts, values = [PROMPT] * 3, OFFSETS + SLOPES * raw
    with serving(scorer) as client:
        for model in (scorer, str(client.base_url)):
            reward, means, columns = lora_rm.reward_function(model, normalize=True), {}, {}
            assert_right(reward.details(prompts, RESPONSES), raw, normalized=True)
            reward(prompts, RESPONSES, log_metric=means.__setitem__, log_extra=columns.__setitem__)
            assert_same([means[f"rewards/lora_rm/attributes/{name}"] for name in NAMES], values.mean(0))
            assert_same([columns[f"lora_rm/attributes/{name}"] for name in NAMES], values.T)
            assert means["rewards/lora_rm/rating"] == pytest.approx(np.mean(columns["lora_rm/rating"]))
        texts = scorer.encoder.tokenizer.apply_chat_template(chats(), tokenize=False)
        logs = client.post("/get_reward", json={"query": texts}).json()["extra_logs"]
        assert_same(logs["attributes/safe"], values[:, 1])


def test_openrlhf_gets_them_as_logs(folder, scorer, raw, monkeypatch):
    monkeypatch.setenv("LORA_RM_MODEL", str(folder))
    texts = scorer.encoder.tokenizer.apply_chat_template(chats(), tokenize=False)
    assert_same(reward_func(texts, None, None)["extra_logs"]["attributes/wordy"].numpy(), raw[:, 2])


def test_a_model_in_ones_own_loop_keeps_its_mix(folder, backbone, raw, tmp_path):
    model = lora_rm.RewardModel.from_pretrained(folder, OTHER_MIX)
    rewards, ids = (SLOPES * raw) @ OTHER_WEIGHTS, torch.tensor(encode(lora_rm.Scorer.of(model))[0].ids)[None]
    assert model(ids).item() == pytest.approx(rewards[0], abs=1e-4)
    assert model.token_values(ids)[0, -1].item() == pytest.approx(rewards[0], abs=1e-4)
    model.save_pretrained(tmp_path / "saved")
    assert_same(lora_rm.load(tmp_path / "saved").score(PROMPT, RESPONSES), rewards)
    with pytest.raises(lora_rm.ConfigError, match=r"data\.columns\.attributes is fixed"):
        lora_rm.RewardModel.from_pretrained(folder, {"data.columns.attributes": NAMES[::-1]})

    fresh = make_model(backbone, **{"data.columns.attributes": NAMES})
    rows = lora_rm.Scorer.of(fresh).details(PROMPT, RESPONSES)
    assert_same(column(rows, "reward"), column(rows, "attributes").mean(1))


@pytest.mark.parametrize("names", [[], NAMES[:2], NAMES[::-1]])
def test_a_run_starts_only_from_an_adapter_with_its_attributes_in_its_order(folder, backbone, names):
    columns = {"data.columns.attributes": names} if names else {}
    model = make_model(backbone, **{"model.quantization": "none"}, **columns)
    with pytest.raises(lora_rm.ModelError, match=r'attributes=\["helpful", "safe", "wordy"\]'):
        load_adapter_weights(model, folder)


def test_a_source_is_known_by_the_end_of_its_path():
    names = short_names(["/home/me/a/train.csv", "/home/me/b/train.csv", "C:\\me\\stars.csv", "rows"])
    assert list(names.values()) == ["a/train.csv", "b/train.csv", "stars.csv", "rows"]
    scales = [READOUT.scales[2].model_copy(update={"source": name}) for name in names.values()]
    assert [Readout(scales=scales).scale_of("", source=path) for path in names] == scales
