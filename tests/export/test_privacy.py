"""Adapters, merged folders and uploads hold none of the user's paths and texts, which are marked here."""

import json
import shutil

import pytest

import lora_rm
from lora_rm.artifacts.manifest import read_manifest
from lora_rm.artifacts.public import public_info
from lora_rm.export.writing import copy_custom_code
from tests.export.hub import install_hub
from tests.export.plain import contents
from tests.export.test_importing import colossalchat, llama_factory
from tests.fixtures.make import unpack
from tests.tiny import PAIRS
from tests.training.helpers import ATTRIBUTES, THUMBS, mixed_sources, rated, run, write_rows

pytestmark = pytest.mark.slow
MARK = "HUSH"


def leaks(folder, *words):
    """The files that hold the mark or one of the words. peft needs the place of an adapter's base."""
    files = {path.name: content for path, content in contents(folder).items()}
    assert {"lora_rm.json", "README.md", "tokenizer_config.json"} <= files.keys()
    if stored := files.get("adapter_config.json"):
        files["adapter_config.json"] = json.dumps(
            json.loads(stored) | {"base_model_name_or_path": ""}
        ).encode()
    return [name for name in files if any(word.encode() in files[name] for word in (MARK, *words))]


def add_keys(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | keys), encoding="utf-8")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp(MARK)


@pytest.fixture(scope="module")
def base(home, backbone):
    """With what other programs leave in a fine-tuned model's files."""
    folder = shutil.copytree(backbone, home / f"{MARK}-base")
    for name in ("config.json", "tokenizer_config.json"):
        add_keys(folder / name, trained_on=[f"/{MARK}"], run_name=MARK, mixture={MARK: 0.5})
    return folder


@pytest.fixture(scope="module")
def sources(home):
    """Every kind of label, each with a bad cell, in files of one name."""
    votes = [{"prompt": p["prompt"], "response_a": p["chosen"], "response_b": p["rejected"]} for p in PAIRS]
    kinds = {
        "pairs": ([*PAIRS, PAIRS[0] | {"margin": MARK}], {}),
        "rankings": (
            [*mixed_sources()[1], {"prompt": "a", "responses": ["b", "c"], "scores": [1, MARK]}],
            {},
        ),
        "votes": ([row | {MARK: f"{MARK} a"} for row in votes], {"columns": {"winner": MARK}}),
        "thumbs": ([*THUMBS, THUMBS[0] | {"label": MARK}], {"columns": {"score": "label"}}),
        "stars": ([*rated(5, 1), rated(MARK, MARK)[0]], {"columns": {"score": "rating"}}),
        "percent": (rated(90, 20), {}),
        "rubric": (
            [*ATTRIBUTES, ATTRIBUTES[0] | {"right": MARK}],
            {"columns": {"attributes": ["right", "long"]}},
        ),
    }
    found = {}
    for kind, (rows, options) in kinds.items():
        (folder := home / f"{MARK}-{kind}").mkdir()
        marked = [row | {"prompt": f"{MARK} {kind} {row['prompt']}"} for row in rows]
        found[kind] = {"path": str(write_rows(folder / f"{MARK}.jsonl", marked)), **options}
    found["votes"]["verdicts"] = {f"{MARK} a": "first"}
    return found


@pytest.fixture(scope="module")
def trained(home, base, sources):
    template = shutil.copy(base / "chat_template.jinja", home / "template.jinja")
    settings = {"data.on_error": "skip", "model.chat_template": template, "train.max_steps": 2}
    settings |= {"data.verdicts": {f"{MARK} b": "second"}, "train.best_source": sources["pairs"]["path"]}
    return run(base, list(sources.values()), home / "run", settings)


def test_an_adapter_is_clean_and_its_run_keeps_the_names(trained, sources):
    assert leaks(trained.adapter) == []
    errors = [error for source in trained.summary["data"]["sources"].values() for error in source["errors"]]
    assert sum(MARK in error for error in errors) == 5
    assert any(MARK in warning for warning in trained.summary["warnings"])
    assert len(read_manifest(trained.adapter).info["verdict"]) == len(trained.summary["verdict"])
    assert "Held-out Spearman on source" in (trained.adapter / "README.md").read_text("utf-8")


@pytest.mark.parametrize("flags", [(), ("--keep-attributes",)])
def test_a_merged_folder_and_its_upload_are_clean(cli, trained, tmp_path, monkeypatch, flags):
    hub = install_hub(monkeypatch, tmp_path / "hub")
    result = cli(
        "merge-adapters", trained.folder, "--output", tmp_path / "out", "--push-to-hub", "a/b", *flags
    )
    assert result.code == 0, result.err
    assert leaks(tmp_path / "out") == leaks(hub / "a/b") == []


def test_each_source_still_gets_its_own_scale(trained, sources):
    for kind, (low, high) in {"stars": (1, 5), "percent": (20, 90)}.items():
        figures = lora_rm.evaluate(
            trained.adapter, [sources[kind]], probes=0, settings={"data.on_error": "skip"}
        )
        (entry,) = figures["labels"]
        assert not entry["scale"]["fitted"]
        assert entry["mae"] < (high - low) / 3


def test_an_adapter_alone_finds_its_base_and_trains_on(trained, sources, tmp_path):
    alone = shutil.copytree(trained.adapter, tmp_path / "alone")
    settings = {"train.start_from": alone, "train.max_steps": 1, "data.on_error": "skip"}
    again = lora_rm.train(data=[sources["rubric"]], output=tmp_path / "again", settings=settings)
    assert leaks(again.adapter) == []
    assert read_manifest(again.adapter).encoding.digest == read_manifest(alone).encoding.digest


@pytest.mark.parametrize("version", range(1, 5))
def test_what_an_earlier_release_stored_is_merged_clean(version, tmp_path, monkeypatch):
    old, hub = unpack(f"v{version}", tmp_path / MARK), install_hub(monkeypatch, tmp_path / "hub")
    file = old / "run/adapter/lora_rm.json"
    file.write_text(file.read_text("utf-8").replace("thumbs.jsonl", f"{MARK}/thumbs.jsonl"), encoding="utf-8")
    adapters = [old / "run"] * (2 if version == 2 else 1)
    lora_rm.merge_adapters(adapters, tmp_path / "out", push_to_hub="a/b", verify=False)
    assert leaks(hub / "a/b", ".jsonl") == []


@pytest.mark.parametrize("is_adapter", [True, False])
def test_an_import_is_clean(base, home, tmp_path, monkeypatch, is_adapter):
    theirs = tmp_path / f"{MARK}-theirs"
    if is_adapter:
        llama_factory(theirs, base, target_modules=["v_proj"])
        add_keys(theirs / "adapter_config.json", corda_config={"cache_file": MARK}, run_name=MARK)
    else:
        colossalchat(theirs, base)
    monkeypatch.chdir(home)
    lora_rm.import_model(theirs, tmp_path / "out", model=base.name)  # A name that could be a Hub id.
    assert leaks(tmp_path / "out") == []


def test_only_the_models_own_code_is_copied(tmp_path):
    files = {"modeling.py": "from .layers import Block\n", "layers.py": "", "my_script.py": MARK}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    (out := tmp_path / "out").mkdir()
    classes = {"AutoModel": "modeling.Model", "AutoConfig": "other/repository--configuration.Config"}
    (out / "config.json").write_text(json.dumps({"auto_map": classes}), encoding="utf-8")
    copy_custom_code(tmp_path, out)
    assert sorted(file.name for file in out.glob("*.py")) == ["layers.py", "modeling.py"]


def test_text_under_a_key_that_is_not_listed_stays_out():
    entry = {"source": MARK, "auc": 0.5, "note": MARK, "scale": {"source": MARK, "slope": 2.0}}
    info = {
        "step": 3,
        "note": MARK,
        "settings": {"a.new": [MARK], "lora.rank": 4},
        "metrics": {"labels": [entry]},
    }
    public = public_info(info)
    assert public["settings"] == {"lora.rank": 4}
    assert public["metrics"] == {"labels": [{"source": "source 1", "auc": 0.5, "scale": {"slope": 2.0}}]}
    assert MARK not in json.dumps(public)
    assert public_info(public) == public
