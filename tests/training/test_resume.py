import errno
import re
import shutil

import pytest

import lora_rm
from lora_rm.artifacts.manifest import read_manifest, write_manifest
from lora_rm.config.loading import load_config
from lora_rm.errors import ConfigError, DataError, ModelError, TrainingError
from lora_rm.losses import bradley_terry
from lora_rm.training import checkpoint as checkpoints
from lora_rm.training.run import train
from tests.export.plain import contents
from tests.tiny import PAIRS, make_backbone
from tests.training.helpers import (
    COLD,
    FLIPPED,
    SAVING,
    assert_identical,
    crash,
    lines,
    reworded,
    run,
    terminate_at,
    write_rows,
)

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]


@pytest.mark.parametrize(
    "settings",
    [
        {"freeze.policy": "gradual", "lora.dropout": 0.2, "train.token_budget": 40},
        {"train.optimizer": "adamw_8bit", "lora.rank": 128, "model.quantization": "int8"},
        {"freeze.policy": "backbone"},
        {"train.hardening": True, "lora.dropout": 0.2},
        {"model.dtype": "float16", "data.eval_fraction": 0, "loss.kind": "plackett_luce"},
    ],
    ids=["gradual", "8-bit", "head", "hardened", "float16"],
)
def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(backbone, tmp_path, settings):
    whole = run(backbone, PAIRS, tmp_path / "whole", SAVING | settings)
    crash(backbone, PAIRS, tmp_path / "broken", SAVING | settings, step=3)
    steps = []
    callback = lambda event: steps.extend([event.step] * (event.kind == "step"))  # noqa: E731
    run(backbone, PAIRS, tmp_path / "broken", SAVING | settings, resume=True, callbacks=[callback])
    assert steps == [3, 4, 5, 6]
    assert_identical(tmp_path / "broken", whole.folder)
    assert sorted(path.name for path in (whole.folder / "checkpoints").iterdir()) == [
        "step-000004",
        "step-000006",
    ]


def test_changes_that_matter_are_refused_by_name(backbone, crashed):
    with pytest.raises(ConfigError, match=r"train\.learning_rate.* 0\.003 .* 0\.1"):
        run(backbone, PAIRS, crashed, {"train.learning_rate": 0.1}, resume=True)
    with pytest.raises(DataError, match=r"\(training\).* 18 .* 16"):
        run(backbone, PAIRS[:20], crashed, resume=True)
    with pytest.raises(DataError, match="text, labels"):
        run(backbone, [pair | {"rejected": "No."} for pair in PAIRS], crashed, resume=True)
    summary = run(backbone, PAIRS, crashed, {"train.token_budget": 50}, resume=True).summary
    assert (summary["steps"], summary["token_budget"]) == (6, 50)


def test_what_a_resume_leaves_out_is_the_runs_own_and_its_changes_are_kept(backbone, pairs_file, tmp_path):
    settings, folder = SAVING | {"loss.centering": 0.01}, tmp_path / "run"
    whole = run(backbone, pairs_file, tmp_path / "whole", settings).folder
    crash(backbone, pairs_file, folder, settings, step=3)
    written = (folder / "config.yaml").stat()
    crash(backbone, pairs_file, folder, {}, resume=True)
    assert (folder / "config.yaml").stat().st_mtime_ns == written.st_mtime_ns
    moved = shutil.copy(pairs_file, tmp_path / "moved.jsonl")
    crash(backbone, moved, folder, {}, resume=True)
    assert load_config(folder).data.train[0].path == str(moved)
    assert_identical(train(output=folder, resume=True).folder, whole)


def test_a_deleted_hold_out_is_drawn_again(backbone, whole, crashed):
    (crashed / "holdout.jsonl").unlink()
    assert_identical(run(backbone, PAIRS, crashed, resume=True).folder, whole.folder)


def test_checkpoints_without_their_settings_are_not_started_over(backbone, crashed):
    (crashed / "config.yaml").unlink()
    with pytest.raises(ConfigError, match=r"config\.yaml"):
        run(backbone, PAIRS, crashed, resume=True)


@pytest.mark.parametrize("settings", [{}, {"freeze.policy": "backbone"}], ids=["adapters", "head"])
def test_a_stop_in_the_heads_stage_leaves_a_run_to_resume(backbone, pairs_file, tmp_path, settings):
    with pytest.raises(TrainingError, match="first step"):
        run(backbone, pairs_file, tmp_path / "run", settings, callbacks=[terminate_at("start", 0)])
    resumed = train(output=tmp_path / "run", resume=True)
    assert_identical(resumed.folder, run(backbone, pairs_file, tmp_path / "whole", settings).folder)


def test_other_weights_under_the_same_name_are_refused(tmp_path):
    backbone = make_backbone(tmp_path / "base")
    crash(backbone, PAIRS, tmp_path / "run")
    make_backbone(backbone, seed=1)
    with pytest.raises(ModelError, match=r"model\.check_base"):
        run(backbone, PAIRS, tmp_path / "run", SAVING, resume=True)


def test_a_base_that_has_moved_is_known_by_its_weights(tmp_path):
    base, data = make_backbone(tmp_path / "base"), write_rows(tmp_path / "pairs.jsonl", PAIRS)
    whole = run(base, data, tmp_path / "whole", SAVING).folder
    crash(base, data, tmp_path / "run")
    with pytest.raises(ModelError, match=r"model\.check_base"):
        train(output=tmp_path / "run", resume=True, model=make_backbone(tmp_path / "other", seed=1))
    moved = {"model.name": base.rename(tmp_path / "moved"), "model.revision": "main"}
    resumed = train(output=tmp_path / "run", resume=True, settings=moved)
    assert_identical(resumed.folder, whole)
    assert len(lora_rm.load(resumed).score("Why?", ["Because."])) == 1


def test_a_run_below_its_data_folder_does_not_read_its_own_files(backbone, tmp_path):
    write_rows(tmp_path / "pairs.jsonl", PAIRS)
    crash(backbone, tmp_path, tmp_path / "runs/first")
    assert train(output=tmp_path / "runs/first", resume=True).summary["steps"] == 6


@pytest.mark.parametrize(("device", "plan"), [("cpu", (45, 3)), ("cuda, 8 GiB", (1024, 0))])
def test_the_memory_plan_is_kept_on_the_same_device_only(backbone, crashed, device, plan):
    path = crashed / "checkpoints/step-000004/state.json"
    stored = checkpoints.RunState.model_validate_json(path.read_bytes())
    assert "cpu" in stored.memory.planned_for
    stored.memory = checkpoints.Memory(stored.memory.planned_for.replace("cpu", device), 45, 3)
    path.write_text(stored.model_dump_json(), encoding="utf-8")
    summary = run(backbone, PAIRS, crashed, SAVING, resume=True).summary
    assert (summary["token_budget"], summary["checkpoint_blocks"]) == plan


def test_a_full_disk_a_damaged_checkpoint_or_none_all_lead_to_the_same_end(
    backbone, pairs_file, tmp_path, monkeypatch, caplog
):
    whole, folder = run(backbone, pairs_file, tmp_path / "whole", SAVING).folder, tmp_path / "run"
    save_file = checkpoints.save_file

    def fill_the_disk(tensors, path):
        if "000006" not in str(path):
            return save_file(tensors, path)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"No space left.*--resume"):
        patch.setattr(checkpoints, "save_file", fill_the_disk)
        run(backbone, pairs_file, folder, SAVING)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000002", "step-000004"]

    (folder / "checkpoints/step-000004/tensors.safetensors").write_bytes(b"")
    train(output=folder, resume=True)
    assert "damaged checkpoint" in caplog.text
    assert_identical(folder, whole)

    finished = lines(folder)
    train(output=folder, resume=True)
    assert lines(folder) == finished

    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(ConfigError, match=r"lora\.rank was 4"):
        train(output=folder, resume=True, settings={"lora.rank": 2})
    with pytest.raises(DataError, match="data changed"):
        train(output=folder, resume=True, data=PAIRS[:20])
    (folder / "summary.json").unlink()
    train(output=folder, resume=True)
    assert lines(folder) != finished
    assert_identical(folder, whole)


def rewards(folder):
    return lora_rm.load(folder).score("Why?", ["Because.", "No idea."])


@pytest.mark.parametrize("checkpoints", ["kept", "damaged", "deleted"])
def test_a_finished_run_has_nothing_to_resume(backbone, whole, finished, checkpoints):
    adapter = finished / "adapter"
    write_manifest(adapter, read_manifest(adapter).model_copy(update={"temperature": 7.0}))
    (adapter / "README.md").write_text("My own card.", encoding="utf-8")
    if checkpoints == "damaged":
        (finished / "checkpoints/step-000006/state.json").write_bytes(b"")
    elif checkpoints == "deleted":
        shutil.rmtree(finished / "checkpoints")
    before, events = contents(finished), []
    again = run(backbone, PAIRS, finished, SAVING, resume=True, callbacks=[events.append])
    assert (again.summary, contents(finished)) == (whole.summary, before)
    assert [(event.kind, event.step) for event in events] == [("start", 6), ("end", 6)]
    assert lora_rm.Scorer.of(events[-1].model).score("Why?", ["Because.", "No idea."]) == rewards(finished)


@pytest.mark.parametrize("key", ["train.max_time", "train.early_stopping"])
def test_a_finished_model_is_not_replaced_by_a_shorter_run(backbone, finished, key):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    assert run(backbone, PAIRS, finished, SAVING | {key: 1}, resume=True).summary["steps"] == 6
    assert contents(finished) == before


def test_an_edited_config_file_is_found_out(crashed):
    shutil.rmtree(crashed / "checkpoints")
    path = crashed / "config.yaml"
    path.write_text(path.read_text(encoding="utf-8").replace("rank: 4", "rank: 2"), encoding="utf-8")
    with pytest.raises(ConfigError, match=r"lora\.rank.* 4 .* 2"):
        train(data=PAIRS, output=crashed, resume=True)


def test_an_unfinished_model_says_so_on_its_card_and_after_a_merge(backbone, crashed, tmp_path):
    lora_rm.merge_adapters(crashed, output=tmp_path / "merged")
    for folder in (crashed / "adapter", tmp_path / "merged"):
        assert "not finished" in (folder / "README.md").read_text(encoding="utf-8")
    run(backbone, PAIRS, crashed, SAVING, resume=True)
    assert "not finished" not in (crashed / "adapter/README.md").read_text(encoding="utf-8")


def test_a_stopped_runs_model_is_not_replaced_by_a_different_run(backbone, crashed, tmp_path):
    before = rewards(crashed)
    shutil.rmtree(crashed / "checkpoints")
    with pytest.raises(ConfigError, match=r"lora\.rank was 4"):
        run(backbone, PAIRS, crashed, {"lora.rank": 2}, resume=True)
    with pytest.raises(DataError, match="data changed"):
        run(backbone, PAIRS[:20], crashed, resume=True)
    with pytest.raises(ModelError, match=r"model\.check_base"):
        run(make_backbone(tmp_path / "other", seed=1), PAIRS, crashed, resume=True)
    crash(backbone, PAIRS, crashed, step=3, resume=True)
    assert rewards(crashed) == before


def test_without_held_out_data_the_adapter_follows_the_checkpoints(backbone, tmp_path, caplog):
    settings, folder = SAVING | {"data.eval_fraction": 0}, tmp_path / "run"
    crash(backbone, PAIRS, folder, settings, step=1)
    assert not (folder / "adapter").exists()
    crash(backbone, PAIRS, folder, settings, step=3, resume=True)
    early = rewards(folder)
    assert re.search("step 2 .*not finished", caplog.text)
    with pytest.raises(TrainingError, match=r"saved.* step 3\b"):
        run(backbone, PAIRS, folder, settings, resume=True, callbacks=[terminate_at("step", 3)])
    assert rewards(folder) != early
    assert re.search("step 3 .*not finished", caplog.text)
    caplog.clear()
    rewards(run(backbone, PAIRS, folder, settings, resume=True))
    assert "not finished" not in caplog.text


def test_the_advice_after_a_refusal_can_be_followed(backbone, pairs_file, tmp_path):
    folder, slower = tmp_path / "run", {"train.learning_rate": 1e-4}
    crash(backbone, pairs_file, folder, {"train.warm_start": True}, step=1)
    with pytest.raises(ConfigError, match=r"config\.yaml.*train\.start_from"):
        train(output=folder, resume=True, settings=slower)
    again = train(
        folder / "config.yaml", output=tmp_path / "again", settings=slower | {"train.start_from": folder}
    )
    assert again.summary["initial_eval"]["loss"] == pytest.approx(lines(folder, "eval")[0]["loss"], abs=1e-5)


def test_more_patience_lets_a_run_that_stopped_early_go_on(backbone, tmp_path):
    def steps(name, patience):
        settings = COLD | {"train.eval_every": 1, "train.early_stopping": patience}
        result = run(backbone, PAIRS, tmp_path / name, settings, eval_data=reworded(FLIPPED), resume=True)
        return result.summary["steps"]

    assert [steps("run", patience) for patience in (1, 1, 3, None)] == [2, 2, 4, 6]
    steps("whole", None)
    assert_identical(tmp_path / "run", tmp_path / "whole")


def test_a_run_that_goes_on_after_stopping_early_writes_its_new_best(backbone, tmp_path, monkeypatch):
    settings = COLD | {"train.eval_every": 1, "train.early_stopping": 1}
    with monkeypatch.context() as patch:
        patch.setattr("lora_rm.training.validation.Validator.is_better", lambda _, new, best: best is None)
        assert run(backbone, PAIRS, tmp_path, settings).summary["steps"] == 2
    settings["train.early_stopping"] = 5
    crash(backbone, PAIRS, tmp_path, settings, step=3, resume=True)
    assert not (tmp_path / "summary.json").exists()
    crash(backbone, PAIRS, tmp_path, settings, resume=True)
    assert read_manifest(tmp_path / "adapter").info["step"] == 4


def test_a_function_is_known_by_its_name_and_by_what_it_freezes(backbone, tmp_path, caplog):
    def settings(frozen):
        return SAVING | {"loss.kind": bradley_terry, "freeze.policy": lambda name, block: block == frozen}

    crash(backbone, PAIRS, tmp_path, settings(0))
    with pytest.raises(ConfigError, match=r"layers.*freeze\.policy"):
        run(backbone, PAIRS, tmp_path, settings(1), resume=True)
    assert run(backbone, PAIRS, tmp_path, settings(0), resume=True).summary["steps"] == 6
    assert re.search(r"WARNING.*loss\.kind", caplog.text)
