import errno
import shutil

import pytest

import lora_rm
from lora_rm.errors import ConfigError, DataError, InputError, TrainingError
from lora_rm.training import state
from lora_rm.training.run import train
from tests.tiny import PAIRS, make_backbone
from tests.training.helpers import assert_identical, lines, run, write_rows

pytestmark = pytest.mark.usefixtures("no_report")
SAVING = {"train.save_every": 2, "train.eval_every": 2}


class Crash(Exception):
    pass


def crash(backbone, data, folder, settings=SAVING, step=5):
    def callback(event):
        if event.kind == "step" and event.step == step:
            raise Crash

    with pytest.raises(Crash):
        run(backbone, data, folder, settings, callbacks=[callback])


@pytest.mark.parametrize(
    "settings",
    [
        {"freeze.policy": "gradual", "train.ema_decay": 0.8, "lora.dropout": 0.2, "train.token_budget": 40},
        {"train.optimizer": "adamw_8bit", "lora.rank": 128, "model.quantization": "int8"},
        {"freeze.policy": "backbone", "train.warm_start": True},
        {"model.dtype": "float16", "data.eval_fraction": 0, "loss.kind": "plackett_luce"},
    ],
    ids=["gradual", "8-bit", "head", "float16"],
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


def test_changes_that_matter_are_refused_by_name(backbone, tmp_path):
    crash(backbone, PAIRS, tmp_path)
    with pytest.raises(ConfigError, match=r"train\.learning_rate was 0\.003 and is now 0\.1"):
        run(backbone, PAIRS, tmp_path, {"train.learning_rate": 0.1}, resume=True)
    with pytest.raises(DataError, match=r"\(training\) had 18 comparisons and now has 15"):
        run(backbone, PAIRS[:20], tmp_path, resume=True)
    with pytest.raises(DataError, match="the text, labels"):
        run(backbone, [pair | {"rejected": "No."} for pair in PAIRS], tmp_path, resume=True)
    summary = run(backbone, PAIRS, tmp_path, {"train.token_budget": 50}, resume=True).summary
    assert (summary["steps"], summary["token_budget"]) == (6, 50)


def test_a_run_begun_under_a_former_default_resumes_with_its_own_command(backbone, tmp_path):
    former = SAVING | {"loss.centering": 0.01}
    whole = run(backbone, PAIRS, tmp_path / "whole", former).folder
    crash(backbone, PAIRS, tmp_path / "run", former)
    with pytest.raises(ConfigError, match=r"loss\.centering was 0\.01"):
        run(backbone, PAIRS, tmp_path / "run", SAVING | {"loss.centering": 0.001}, resume=True)
    assert_identical(run(backbone, PAIRS, tmp_path / "run", SAVING, resume=True).folder, whole)


def test_other_weights_under_the_same_name_are_refused(tmp_path):
    backbone = make_backbone(tmp_path / "base")
    crash(backbone, PAIRS, tmp_path / "run")
    make_backbone(backbone, seed=1)
    with pytest.raises(InputError, match="not those that the run began with"):
        run(backbone, PAIRS, tmp_path / "run", SAVING, resume=True)


def test_a_base_that_has_moved_is_known_by_its_weights(tmp_path):
    base, data = make_backbone(tmp_path / "base"), write_rows(tmp_path / "pairs.jsonl", PAIRS)
    whole = run(base, data, tmp_path / "whole", SAVING).folder
    crash(base, data, tmp_path / "run")
    with pytest.raises(InputError, match="not those that the run began with"):
        train(output=tmp_path / "run", resume=True, model=make_backbone(tmp_path / "other", seed=1))
    resumed = train(output=tmp_path / "run", resume=True, model=base.rename(tmp_path / "moved"))
    assert_identical(resumed.folder, whole)
    assert len(lora_rm.load(resumed).score("Why?", ["Because."])) == 1


def test_a_run_below_its_data_folder_does_not_read_its_own_files(backbone, tmp_path):
    write_rows(tmp_path / "pairs.jsonl", PAIRS)
    crash(backbone, tmp_path, tmp_path / "runs/first")
    assert train(output=tmp_path / "runs/first", resume=True).summary["steps"] == 6


@pytest.mark.parametrize(("device", "plan"), [("cpu", (45, 3)), ("cuda, 8 GiB", (1024, 0))])
def test_the_memory_plan_is_kept_on_the_same_device_only(backbone, tmp_path, device, plan):
    crash(backbone, PAIRS, tmp_path)
    path = tmp_path / "checkpoints/step-000004/state.json"
    stored = state.RunState.model_validate_json(path.read_bytes())
    assert stored.planned_for == "cpu"
    stored.planned_for, stored.token_budget, stored.checkpoint_blocks = device, 45, 3
    path.write_text(stored.model_dump_json(), encoding="utf-8")
    summary = run(backbone, PAIRS, tmp_path, SAVING, resume=True).summary
    assert (summary["token_budget"], summary["checkpoint_blocks"]) == plan


def test_a_full_disk_a_damaged_checkpoint_or_none_all_lead_to_the_same_end(
    backbone, pairs_file, tmp_path, monkeypatch, caplog
):
    whole, folder = run(backbone, pairs_file, tmp_path / "whole", SAVING).folder, tmp_path / "run"
    save_file = state.save_file

    def fill_the_disk(tensors, path):
        if "000006" not in str(path):
            return save_file(tensors, path)
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match=r"No space left.*--resume"):
        patch.setattr(state, "save_file", fill_the_disk)
        run(backbone, pairs_file, folder, SAVING)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000002", "step-000004"]

    (folder / "checkpoints/step-000004/tensors.safetensors").write_bytes(b"")
    train(output=folder, resume=True)
    assert "Skipping the damaged checkpoint" in caplog.text
    assert_identical(folder, whole)

    finished = lines(folder)
    train(output=folder, resume=True)
    assert lines(folder) == finished

    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(ConfigError, match=r"lora\.rank was 4"):
        train(output=folder, resume=True, settings={"lora.rank": 2})
    with pytest.raises(DataError, match="a finished run on other data"):
        train(output=folder, resume=True, data=PAIRS[:20])
    train(output=folder, resume=True)
    assert lines(folder) != finished
    assert_identical(folder, whole)
