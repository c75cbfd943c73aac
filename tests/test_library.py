"""The library as someone uses it from a script or a notebook."""

import html
import json
import logging
import re
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
import yaml
from markdown_it import MarkdownIt

import lora_rm
from lora_rm import display
from lora_rm.figures import first_line
from lora_rm.training.closing import closing_lines
from tests.tiny import PAIRS, make_adapter
from tests.training.helpers import THUMBS, run, write_rows

SHEET = [{"prompt": p["prompt"], "a": p["chosen"], "b": p["rejected"], "winner": "A"} for p in PAIRS]
SHEET[0] |= {"a": PAIRS[0]["rejected"], "b": PAIRS[0]["chosen"], "winner": "B"}
COLUMNS = {"data.columns": {"responses": ["a", "b"], "winner": "winner"}}


@pytest.fixture
def logger():
    logger = logging.getLogger("lora_rm")
    yield logger
    logger.setLevel(logging.NOTSET)


def test_a_script_sees_progress_notices_and_warnings_until_it_sets_a_level(
    backbone, tmp_path, capsys, monkeypatch, logger
):
    monkeypatch.setattr(logging.root, "handlers", [])
    result = run(backbone, SHEET, tmp_path / "shown", COLUMNS | {"train.max_steps": 2}, val_size=0.1)
    out, err = capsys.readouterr()
    assert all(words in err for words in ("means b wins", "Step 2/2", "Held out at step 2"))
    assert f"warning: {result.summary['warnings'][0]}" in err
    assert (out, logger.level, logger.handlers, logger.propagate) == ("", logging.NOTSET, [], True)
    logger.setLevel("ERROR")
    lora_rm.evaluate(result, probes=1)
    assert capsys.readouterr() == ("", "")


def test_a_programs_own_handlers_get_what_they_asked_for_and_nothing_is_said_twice(capsys, caplog):
    def speak():
        with display.showing_work():
            logging.getLogger("lora_rm.data").info("notice")
            logging.getLogger("lora_rm.data").warning("warning")

    speak()
    assert (capsys.readouterr().err, caplog.messages) == ("notice\n", ["warning"])
    caplog.clear()
    with caplog.at_level(logging.INFO):
        speak()
    assert (capsys.readouterr().err, caplog.messages) == ("", ["notice", "warning"])


def test_a_notebook_gets_one_bar_that_is_redrawn_and_then_removed(monkeypatch):
    shown = []

    def first(content, **options):
        shown.append(content)
        return SimpleNamespace(update=lambda content, **options: shown.append(content))

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=first))
    monkeypatch.setattr(display, "_IN_NOTEBOOK", True)
    with display.showing_work():
        display.show_progress("<b>.csv", 0, "0%")
        display.show_progress("<b>.csv", 0.5, "50%", always=True)
    assert '&lt;b&gt;.csv <progress value="0.5000">' in shown[1]["text/html"]
    assert shown[2:] == [{"text/plain": ""}]


def test_a_run_and_an_evaluation_show_their_summaries_in_a_notebook(backbone, tmp_path):
    result = run(backbone, PAIRS, tmp_path / "<i>", {"train.max_steps": 1})
    page = result._repr_mimebundle_(None, None)["text/html"]
    assert f"accuracy {result.summary['eval']['accuracy']:.1%}" in page
    assert "lora_rm.evaluate(" in page
    assert "<i>" not in page
    found = lora_rm.evaluate(result, probes=0)
    page = found._repr_mimebundle_(None, None)["text/html"]
    assert "this model" in page
    assert "<i>" not in page
    assert yaml.safe_load(yaml.safe_dump(found)) == json.loads(json.dumps(found))


def test_the_functions_return_what_json_prints(cli, backbone, pairs_file):
    printed = json.loads(cli("inspect", pairs_file, "--model", backbone, "--show", 1, "--json").out)
    assert lora_rm.inspect(pairs_file, model=backbone, show=1) == printed
    assert lora_rm.inspect(pd.DataFrame(PAIRS), model=backbone, show=1) == printed
    with pytest.raises(lora_rm.ConfigError, match="one source"):
        lora_rm.inspect([pairs_file, pairs_file])
    printed = json.loads(cli("plan", "--model", backbone, "--memory", "8GB", "lora.rank=2", "--json").out)
    assert lora_rm.plan(model=backbone, memory="8GB", lora_r=2) == printed
    assert lora_rm.plan(model=backbone, memory="8GB") != printed


def test_familiar_keywords_are_settings(backbone, tmp_path):
    result = run(backbone, PAIRS, tmp_path, learning_rate=5e-4, max_steps=1)
    stored = yaml.safe_load((result.folder / "config.yaml").read_bytes())["train"]
    assert (stored["learning_rate"], result.summary["steps"]) == (5e-4, 1)


@pytest.mark.parametrize(
    ("keyword", "fix"),
    [
        ("epochs", 'settings={"train.epochs": 3}'),
        ("train_dataset", "data="),
        ("learning_rat", "'learning_rate'"),
        ("verbose", "setLevel"),
    ],
)
def test_another_keyword_gets_its_fix(keyword, fix):
    with pytest.raises(lora_rm.ConfigError) as refusal:
        lora_rm.train(**{keyword: 3})
    assert fix in str(refusal.value)


def test_a_model_in_memory_is_evaluated_and_trainers_refuse_it_with_the_way_out(adapter, tmp_path):
    import datasets
    import transformers
    import trl

    model = lora_rm.RewardModel.from_pretrained(adapter).train()
    loss = lora_rm.evaluate(adapter, PAIRS, probes=0)["loss"]
    assert lora_rm.evaluate(model, PAIRS, probes=0)["loss"] == pytest.approx(loss)
    assert model.training
    options = {"output_dir": tmp_path, "use_cpu": True, "bf16": False}
    with pytest.raises(lora_rm.ModelError, match=r"Use lora_rm\.train"):
        transformers.Trainer(model, transformers.TrainingArguments(**options))
    with pytest.raises(AttributeError, match=r"Use lora_rm\.train"):
        trl.RewardTrainer(model, trl.RewardConfig(**options), train_dataset=datasets.Dataset.from_list(PAIRS))


def test_two_models_are_compared_on_the_pairs_on_which_they_disagree(
    cli, adapter, backbone, pairs_file, tmp_path
):
    other = make_adapter(tmp_path / "other", backbone, seed=3)
    old, new = (
        [scorer.best(each["prompt"], [each["chosen"], each["rejected"]]) == 0 for each in PAIRS]
        for scorer in map(lora_rm.load, (adapter, other))
    )
    differing = [right for right, before in zip(new, old, strict=True) if right != before]
    assert differing
    lines = cli("evaluate", adapter, other, "--data", pairs_file, "--probes", 0).out.splitlines()
    table = lines[lines.index("Models on comparisons") :][:12]
    assert any(f"{sum(differing)} of {len(differing)}" in line for line in table)
    assert not any("Calibration" in line for line in lines)


def test_from_pretrained_takes_familiar_keywords(backbone):
    model = lora_rm.RewardModel.from_pretrained(backbone, lora_r=2)
    assert (model.peft_config.r, model.tokenizer.decode(model.tokenizer.eos_token_id)) == (2, "</s>")


def test_the_console_the_summary_the_report_and_the_cards_have_the_same_verdict(cli, backbone, tmp_path):
    files = [write_rows(tmp_path / name, THUMBS) for name in ("a.jsonl", "_x_ `<b>` &amp;.jsonl")]
    sources = ["--data", files[0], "--data", files[1], "--data", write_rows(tmp_path / "c.jsonl", PAIRS)]
    result = cli(
        "train", "--model", backbone, *sources, "--output", tmp_path / "run", "max_steps=1", "--json"
    )
    printed = json.loads(result.out)
    summary = json.loads((tmp_path / "run/summary.json").read_bytes())
    assert printed == summary | {"folder": str(tmp_path / "run"), "adapter": str(tmp_path / "run/adapter")}
    warnings, verdict = (
        summary["warnings"],
        [f"{each['level']}: {each['text']}" for each in summary["verdict"]],
    )
    assert any(files[1].name in each for each in warnings)
    assert result.err.splitlines()[-len(warnings) :] == [f"warning: {each}" for each in warnings]
    first, *rest = closing_lines(tmp_path / "run", summary)
    assert first == first_line(summary["verdict"])
    shown = [first, *rest]
    report = html.unescape(re.sub("</?code>", "`", (tmp_path / "run/report.html").read_text("utf-8")))
    for finding in summary["verdict"]:
        assert sum(finding["text"] in line for line in shown) == 1
        assert finding["text"] in report
    # A card may be published, so it numbers the files.
    public = [each.replace(files[0].name, "source 1").replace(files[1].name, "source 2") for each in verdict]
    public[0] = first.replace(files[0].name, "source 1").replace(files[1].name, "source 2")
    merged = lora_rm.merge_adapters(printed["folder"], tmp_path / "merged", verify=False).folder
    for folder in (tmp_path / "run/adapter", merged):
        card = (folder / "README.md").read_text("utf-8")
        section = re.sub(r"# Reward.*## Other findings", "", card.split("---")[2], flags=re.S).split("\n## ")[
            0
        ]
        items = [each.children for each in MarkdownIt().parse(section) if each.children]
        texts = [
            [f"`{part.content}`" if part.type == "code_inline" else part.content for part in parts]
            for parts in items
        ]
        assert list(map("".join, texts)) == public
        assert str(tmp_path) not in card
