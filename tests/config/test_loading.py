import functools
import json
import logging
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lora_rm.config import loading
from lora_rm.config.aliases import ALIASES
from lora_rm.config.loading import dump_config, load_config, parse_assignments, run_config, save_config
from lora_rm.config.schema import known_keys
from lora_rm.errors import ConfigError

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def load(tmp_path):
    def load(text, *assignments, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "run.yaml", parse_assignments(list(assignments)))

    return load


def test_later_layers_win_and_only_given_keys_count_as_set(load):
    config = load("lora: {rank: 4, alpha: 9}\ntrain.seed: 3\nfreeze:\n", "lora.rank=8")
    assert (config.lora.rank, config.lora.alpha, config.train.seed) == (8, 9, 3)
    assert config.lora.model_fields_set == {"rank", "alpha"}
    assert config.model.model_fields_set == set()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(load, encoding):
    config = load("output: größe\r\ntrain:\r\n  learning_rate: 3e-5\r\n", encoding=encoding)
    assert (config.output, config.train.learning_rate) == ("größe", 3e-5)


@pytest.mark.parametrize("text", ["007", "1e5", "no", "On", "1.10", "2024-01-02", "12:30", "0x1F"])
def test_text_stays_text(load, text):
    written = f"model.revision: {text}\ndata:\n  train: {text}\n  columns: {{prompt: {text}}}\n"
    config = load(f"{written}  verdicts:\n    {text}: first\n", f"output={text}", f"data.eval=[{text}]")
    assert config.model.revision == config.output == config.data.columns["prompt"] == text
    assert config.data.train[0].path == config.data.eval[0].path == text
    assert config.data.verdicts == {text: "first"}


def test_assignments_are_read_by_the_type_of_their_key(load):
    expected = {
        "freeze.policy=pattern": "pattern",
        "freeze.patterns=*.mlp.*": ["*.mlp.*"],
        "lora.targets=q_proj, v_proj": ["q_proj", "v_proj"],
        "output=a: b #c": "a: b #c",
        "model.layers=1.0": 1.0,
        "train.seed=010": 10,
        "train.betas=[0.5, 9e-1]": (0.5, 0.9),
        "train.warm_start=off": False,
        "model.quantization=none": "none",
        "train.max_steps=null": None,
        "train.save_every=None": None,
        "data.eval=None": [],
        "model.revision=None": "None",
        "data.max_rows=1e3": 1000,
        "model.name=[x]y": "[x]y",
    }
    config = load("", *expected, "data.train={path: a.csv, weight: 2}", "model.mix.length=-1")
    assert {each: config.get(each.partition("=")[0]) for each in expected} == expected
    assert type(config.model.layers) is float
    assert type(load("model.layers: 1").model.layers) is int
    assert (config.data.train[0].weight, config.model.mix) == (2, {"length": -1})


def test_a_changed_copy_counts_its_changes_as_given(load):
    config = load("lora.rank: 4")
    changed = config.changed({"model.layers": 3}, output="out")
    assert changed.given() == {"model.layers": 3, "lora.rank": 4, "output": "out"}
    assert config.given() == {"lora.rank": 4}


def test_one_column_joins_the_others(load):
    config = load("data.columns: {prompt: Q, chosen: A}", "data.columns.chosen=B", "data.columns.rejected=C")
    assert config.data.columns == {"prompt": "Q", "chosen": "B", "rejected": "C"}


def test_anchors_share_a_mapping(load):
    config = load("data:\n  train:\n  - &a {path: a, weight: 2}\n  - {<<: *a, path: b}\n")
    assert [(source.path, source.weight) for source in config.data.train] == [("a", 2), ("b", 2)]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("lora: {rnak: 4}", ["'lora.rnak'", "Did you mean 'lora.rank'"]),
        ("train: {max_length: 4}", ["Did you mean 'data.max_length'"]),
        ("batch_size: 4", ["Did you mean 'train.batch_size'"]),
        ("data.train: {path: a, wieght: 2}", ["data.train[0].wieght", "Did you mean 'weight'"]),
        ("data.train.max_rows: 2", ["{path: FILE"]),
        ("lora.rank: 0", ["lora.rank has the value 0", "greater than or equal to 1"]),
        ("lora.rank: yes", ["'yes'", "integer"]),
        ("lora_r: many", ["given as lora_r", "'many'"]),
        ("learning_rate: 0,001", ["decimal point"]),
        ("model.quantization: NF4", ["Did you mean 'nf4'"]),
        ("loss: hinj", ["Did you mean 'hinge'"]),
        ("freeze.policy: bottom", ["needs freeze.layers"]),
        ("seed: 1\nseed: 2", ["line 2", "twice"]),
        ("seed: 1\ntrain: {seed: 2}", ["train.seed is set twice"]),
        ("train:\n\tseed: 1", ["line 2", "Indent with spaces"]),
        ("model:\xa0\n  name: a", ["line 1", "non-breaking space"]),
        ("model:\n  name:\xa0a", ["line 2", "non-breaking space"]),
        ("lora:\n\xa0\xa0rank: 4", ["line 2", "non-breaking space"]),
        ("output: a\xa0# where", ["line 1", "non-breaking space"]),
        ("colour: 1\nlora: {rnak: 4}\nflavour: 2", ["'colour'", "'lora.rnak'", "'flavour'"]),
        ("quantization_type: int4", ["nf4 or fp4"]),
        ("```yaml\nseed: 1", ["Markdown fence"]),
        ("output: [a\n", ["line 1", "not valid YAML"]),
        ("warmup_ratio: 1", ["below 1"]),
        ("train: 3", ["a group"]),
        ("- a", ["not a settings file"]),
        ("output: !!python/name:os.getcwd", ["line 1", "tag"]),
        ("output: &a [*a]", ["nested too deeply"]),
        (
            "a: &a [x, x, x]\n"
            + "".join(f"{b}: &{b} [*{a}, *{a}, *{a}]\n" for a, b in pairwise("abcdefghijklmnopq")),
            ["too large"],
        ),
        ("format_version: 99\nnew: 1", ["format version 99", "Upgrade"]),
        ("[" * 5000, ["nested too deeply"]),
        ("#" * (2**20 + 1), ["over 1 MB"]),
        ("stage: dpo", ["only rm"]),
        ("gradient_accumulation_steps: 0", ["whole number"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_errors_name_the_file_and_the_fix(load, text, parts):
    with pytest.raises(ConfigError) as caught:
        load(text)
    for part in ["run.yaml", *parts]:
        assert part in str(caught.value)


def test_a_legacy_encoding_is_refused_by_name(load):
    with pytest.raises(ConfigError, match="UTF-8"):
        load("output: größe", encoding="cp1252")


def test_a_flat_file_with_familiar_names(load, caplog):
    caplog.set_level(logging.INFO, "lora_rm")
    text = """
        model_name: some/model
        learning_rate: 3e-5
        num_train_epochs: 2
        max_length: 512
        per_device_train_batch_size: 2
        gradient_accumulation_steps: 16
        per_device_eval_batch_size: 4
        gradient_checkpointing: true
        eval_steps: 500
        save_steps: 1000
        warmup_steps: 600
        warmup_ratio: 0
        max_steps: -1
        weight_decay: 0.01
        max_grad_norm: 2.0
        output_dir: out
        loss: rank
        freeze_layer: 16
        lora_target: all
        quantization_bit: 8
        bf16: true
        fp16: false
        report_to: none
        datasets: [webgpt, hfsummary]
    """
    expected = {
        "model": {"name": "some/model", "quantization": "int8", "dtype": "bfloat16"},
        "freeze": {"policy": "bottom", "layers": 16},
        "data": {"max_length": 512, "train": ["webgpt", "hfsummary"]},
        "train": {
            "learning_rate": 3e-5, "epochs": 2, "batch_size": 32, "checkpoint_blocks": "all", "warmup": 600,
            "eval_every": 500, "save_every": 1000, "weight_decay": 0.01, "max_grad_norm": 2,
        },
        "output": "out",
    }  # fmt: skip
    assert load(text).model_dump() == load_config(None, expected).model_dump()
    assert "per_device_eval_batch_size" in caplog.text
    assert load(text, "gradient_accumulation_steps=4").train.batch_size == 8
    assert load(text, "train.batch_size=5").train.batch_size == 5


def test_a_false_switch_undoes_only_itself(load):
    assert load("load_in_4bit: false").model.quantization == "none"
    assert load("load_in_4bit: false\nload_in_8bit: true").model.quantization == "int8"
    assert load("bf16: true", "bf16=false").model.dtype == "auto"
    assert load("bf16: true", "fp16=false").model.dtype == "bfloat16"
    assert load("max_steps: 5", "max_steps=-1").train.max_steps is None
    assert load("gradient_checkpointing: 1\nbf16: None").given() == {"train.checkpoint_blocks": "all"}
    assert load("freeze_layer: 5", "freeze_layer=0").freeze.policy == "none"


def test_odd_spaces_around_a_value_are_dropped_unless_quoted(load):
    config = load("model:\n  name: \xa0a/b\u202f\nlora.rank\xa0: \xa04\noutput: '\xa0x'")
    assert (config.model.name, config.lora.rank, config.output) == ("a/b", 4, "\xa0x")


def test_trls_names_bring_trls_defaults(load):
    config = load("lora_r: 64\nload_in_4bit: true")
    for each in (config, load_config(None, dict(config))):
        assert (each.lora.alpha, each.model.double_quantization) == (32, False)
        # A stored adapter's own value, and that of a run to be resumed, must win over it.
        assert "double_quantization" not in each.model.model_fields_set
    config = load("use_bnb_nested_quant: true\nlora_r: 64\nload_in_4bit: true", "lora.alpha=8")
    assert (config.lora.alpha, config.model.double_quantization) == (8, True)
    config = load("lora_rank: 64\nquantization_bit: 4")
    assert (config.lora.alpha, config.model.double_quantization) == (None, True)


@pytest.mark.parametrize("policy", ["none", "backbone"])
def test_deleting_any_line_of_a_runs_config_selects_todays_default(load, policy):
    whole = dump_config(load_config(None, {"freeze.policy": policy}))
    for key in set(known_keys()) - {"output", "freeze.policy"}:
        section, name = key.split(".")
        edited = whole | {section: {other: value for other, value in whole[section].items() if other != name}}
        assert dump_config(load(json.dumps(edited))) == whole, key


@pytest.mark.parametrize(
    ("release", "labels", "experts", "layers"),
    [
        ("v1", "comparisons", False, 1.0),
        ("v1_mixture", "all", False, 1.0),
        ("v2", "all", False, 1.0),
        ("v3", "all", True, 1.0),
        ("v4", "all", True, 1),
    ],
)
def test_an_earlier_releases_config_means_what_its_run_did(tmp_path, release, labels, experts, layers):
    stored = (FIXTURES / release / "run/config.yaml").read_text("utf-8")
    (tmp_path / "config.yaml").write_text(stored.replace("policy: none", "policy: backbone"), "utf-8")
    config = run_config(tmp_path)
    assert (config.data.labels, config.model.quantize_experts) == (labels, experts)
    assert (config.model.layers, config.train.rescale_head, config.train.hardening) == (layers, False, False)
    assert config.data.empty_responses == "skip"


@pytest.mark.parametrize("release", ["v1", "v2", "v3", "v4"])
def test_a_new_run_from_an_earlier_releases_config_takes_no_harmful_former_default(load, release):
    stored = (FIXTURES / release / "run/config.yaml").read_text("utf-8")
    config = load(stored)
    assert (config.data.empty_responses, config.data.labels, config.train.rescale_head) == (
        "auto",
        "all",
        True,
    )
    assert (config.lora.rank, config.train.learning_rate) == (2, 0.005)
    assert load(stored, "data.empty_responses=skip").data.empty_responses == "skip"
    assert load(stored.replace("responses: skip", "responses: keep")).data.empty_responses == "keep"


def test_a_value_that_was_chosen_is_no_former_default(load, tmp_path):
    save_config(load("data: {empty_responses: skip}"), tmp_path / "config.yaml")
    assert load_config(tmp_path).data.empty_responses == "skip"


def test_a_shapes_former_names_are_read_in_a_file(load):
    data = load(
        "data.format: arena\ndata:\n  train: [{path: a, format: trl}, {path: b, format: labels}]"
    ).data
    assert [each.format for each in (data, *data.train)] == ["verdict", "pairs", "labels"]


@pytest.mark.parametrize(
    ("text", "quantization"),
    [
        ("bnb_4bit_quant_type: fp4\nload_in_4bit: true", "fp4"),
        ("bnb_4bit_quant_type: nf4\nload_in_4bit: false", "none"),
        ("quantization_bit: 4\nquantization_type: fp4\ndouble_quantization: true", "fp4"),
        ("quantization_type: nf4\nquantization_bit: 8", "int8"),
    ],
)
def test_the_kind_of_four_bits_does_not_turn_them_on(load, text, quantization):
    assert load(text).model.quantization == quantization


def test_the_training_split_is_not_evaluated_on_and_other_common_keys_get_a_notice(load, caplog):
    caplog.set_level(logging.INFO, "lora_rm")
    ignored = ["attn_implementation", "flash_attn", "dataset_dir"]
    text = "dataset_train_split: prefs\ndataset_name: a/b\neval_dataset: c/d\n"
    data = load(text + "".join(f"{key}: x\n" for key in ignored)).data
    assert [data.resolve(source).split for source in (*data.train, *data.eval)] == ["prefs", None]
    assert [record.message.split()[0] for record in caplog.records] == ignored


def test_every_alias_names_a_real_key():
    assert {alias.key for alias in ALIASES.values()} - {""} <= set(known_keys())


def test_a_recipe_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "8gb.yaml").write_text("lora.rank: 3", encoding="utf-8")
    monkeypatch.setattr(loading, "RECIPES", tmp_path)
    assert load_config("8GB").lora.rank == 3
    with pytest.raises(ConfigError, match=r"'8gb'\?"):
        load_config("9gb")


def test_a_saved_config_works_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "a.jsonl").touch()
    monkeypatch.chdir(tmp_path)
    config = load_config(None, {"model": "base", "data": ["*.jsonl", "org/set"], "learning_rate": 3e-5})
    expected = dump_config(config)
    save_config(config, tmp_path / "run" / "config.yaml")
    monkeypatch.chdir(tmp_path / "base")
    again = load_config(tmp_path / "run")
    assert dump_config(again) == expected
    assert again.model.name == str(tmp_path / "base")
    assert [source.path for source in again.data.train] == [str(tmp_path / "*.jsonl"), "org/set"]
    assert [source.name for source in again.data.train] == ["*.jsonl", "org/set"]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.text() | st.sampled_from(["null", "None", "~", "007", "1e5", "a,b", "no", "<<", "=", "a\x85b"]))
def test_any_text_survives_saving(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    given = {"model.revision": text, "model.new_tokens": [text], "data.verdicts": {text: "tie"}}
    config = load_config(None, given)
    save_config(config, path)
    assert load_config(path).model_dump() == config.model_dump()


def test_a_run_that_used_a_function_loads_and_says_what_is_missing(tmp_path):
    save_config(load_config(None, {"loss.kind": functools.partial(max)}), tmp_path / "config.yaml")
    with pytest.raises(ConfigError, match=r"<function.*Python"):
        load_config(tmp_path).loss.kind(0, 0, 0, 0)


def test_the_files_in_the_migration_guide_load(load, pytestconfig):
    page = (pytestconfig.rootpath / "docs" / "migrating.md").read_text(encoding="utf-8")
    trl, factory = (load(block.partition("```")[0]) for block in page.split("```yaml\n")[1:])
    assert (trl.train.batch_size, trl.train.learning_rate, trl.output) == (32, 1e-4, "runs/from-trl")
    assert (factory.lora.rank, factory.lora.targets, factory.train.schedule) == (8, None, "cosine")
    assert factory.data.train[0].path == "data/pairs.json"
