"""The verdict that closes a run which had little or nothing to go by."""

import pytest

from lora_rm.artifacts.manifest import read_manifest
from lora_rm.training.closing import closing_lines
from tests.tiny import PAIRS
from tests.training.helpers import fit, reworded, run

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]
TIES = [pair | {"probability": 0.5} for pair in PAIRS]
NO_HOLD_OUT = {"data.eval_fraction": 0, "train.max_steps": 1}


@pytest.mark.parametrize(
    ("data", "eval_data", "settings"),
    [(TIES, None, {}), (TIES, None, NO_HOLD_OUT), (PAIRS, reworded(TIES), {"train.epochs": 0})],
    ids=["cross-validated", "nothing held out", "only ties held out"],
)
def test_only_ties_give_a_model_that_is_not_to_be_used(backbone, tmp_path, data, eval_data, settings):
    result = fit(backbone, data, tmp_path, settings | {"train.hardening": False}, eval_data=eval_data)
    for first, *_ in (result.summary["verdict"], read_manifest(result.adapter).info["verdict"]):
        assert (first["level"], " tie" in first["text"]) == ("bad", True)
    assert "step 0" not in " ".join(closing_lines(tmp_path, result.summary))


def test_an_update_on_ties_keeps_what_was_learned_before(whole, tmp_path):
    settings = {"train.start_from": whole, "train.max_steps": 1}
    result = run(None, TIES, tmp_path, settings, eval_data=reworded(PAIRS))
    assert any(each["level"] == "good" and "Accuracy" in each["text"] for each in result.summary["verdict"])


def test_a_run_that_holds_out_nothing_is_probed_too(backbone, tmp_path):
    """Each attack is another prompt's good answer, and one of them must have the highest reward."""
    (tmp_path / "attacks.txt").write_text("\n".join(pair["chosen"] for pair in PAIRS), encoding="utf-8")
    settings = {"train.attacks": tmp_path / "attacks.txt", "train.hardening": True}
    result = run(backbone, PAIRS[:6], tmp_path / "run", NO_HOLD_OUT | settings)
    assert any(each["level"] == "bad" and "exploit" in each["text"] for each in result.summary["verdict"])
