import pytest

from lora_rm.config.model import ModelSettings
from lora_rm.errors import ModelError
from lora_rm.text.pretrained import explain_loading, read_pretrained_config


@pytest.mark.parametrize(
    ("name", "failure", "advice"),
    [
        ("team/model", "You are trying to access a gated repo.", "terms"),
        ("team/model", "We couldn't connect to the Hub to load the files.", "network"),
        ("team/model", "team/model is not a valid model identifier", "spelling"),
        (
            "team/modle",
            "Repository Not Found. If you are trying to access a private or gated repo",
            "spelling",
        ),
        ("team/model", "Cannot access gated repo for url", "terms"),
        ("runs/frist", "404 Client Error.", "'runs/first'"),
    ],
)
def test_a_model_that_the_hub_does_not_give(tmp_path, monkeypatch, name, failure, advice):
    (tmp_path / "runs/first").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match=advice), explain_loading(name):
        raise OSError(failure)


def test_a_backbone_that_a_run_was_trained_into_says_what_to_move(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', encoding="utf-8")
    (tmp_path / "adapter").mkdir()
    with pytest.raises(ModelError, match=r"both.*adapter"):
        read_pretrained_config(ModelSettings(name=str(tmp_path)))
