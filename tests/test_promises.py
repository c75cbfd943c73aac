"""Every name that the manual shows exists: in the library, the commands, the settings, JSON and routes."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

import lora_rm
from lora_rm.cli.app import app
from lora_rm.config.aliases import ALIASES
from lora_rm.config.schema import known_keys
from tests.fixtures.make import VERSIONS, unpack
from tests.serving.live import serving

ROOT = Path(__file__).parents[1]
MANUAL = {
    page.relative_to(ROOT).as_posix(): page.read_text("utf-8")
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
}
# For a page's tables of JSON keys: the headings of their columns, and the commands that write them all.
JSON_TABLES = {
    "docs/training.md": (["In `summary.json`"], ["train run/config.yaml --output new --json"]),
    "docs/json.md": (
        ["Key of `inspect`", "Key of `evaluate`", "Key of an entry", "Key of a difference"],
        [
            *(f"inspect pairs.jsonl --model base {more} --json" for more in ("", "--eval-data pairs.jsonl")),
            "evaluate run --probes 1 --json",
            "evaluate run merged --data pairs.jsonl --probes 0 --json",
        ],
    ),
    "docs/scoring.md": (
        ["Field"],
        ["score run kept --data pairs.jsonl --best --explain", "score run --data thumbs.jsonl --best"],
    ),
}


def shown(pattern):
    found = {match for text in MANUAL.values() for match in re.findall(pattern, text)}
    assert found, pattern
    return sorted(found)


def table(page, heading):
    """The rows of each table that has this heading, as dicts of their cells."""
    rows = []
    for text in re.findall(r"(?:^\|.*\n)+", MANUAL[page], re.MULTILINE):
        lines = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)] for line in text.splitlines()]
        if heading in lines[0]:
            rows += [dict(zip(lines[0], cells, strict=False)) for cells in lines[2:]]
    assert rows, f"{page} has no table of {heading}"
    return rows


def names(text):
    return set(re.findall(r"`([a-z_]+)`", text))


def keys(value):
    """At any depth."""
    if isinstance(value, dict):
        return set(value) | keys(list(value.values()))
    return set().union(*map(keys, value)) if isinstance(value, list) else set()


def test_the_library():
    for name in shown(r"(?<![\w/])lora_rm(?:\.(?!json\b)\w+)+"):
        resolve_name(name)
    for name in lora_rm.__all__:
        getattr(lora_rm, name)


def test_the_keywords_of_functions():
    calls = shown(r"(?:`|lora_rm\.)([\w.]+)\(([^()]*)\)")
    for name, arguments in calls:
        if name.partition(".")[0] in lora_rm.__all__:
            parameters = inspect.signature(resolve_name(f"lora_rm:{name}")).parameters
            accepted = {*parameters, *(ALIASES if "keywords" in parameters else ())}
            assert set(re.findall(r"(?:^|\s)(\w+)=(?!=)", arguments)) <= accepted, name
    arguments = names("".join(row["Argument"] for row in table("docs/serving.md", "Argument")))
    assert arguments <= set(inspect.signature(lora_rm.reward_function).parameters)


def test_the_commands_and_their_flags():
    commands = typer.main.get_command(app).commands
    assert set(shown(r"`lora-rm ([a-z][a-z-]*)")) <= set(commands)
    flags = {flag for command in commands.values() for each in command.params for flag in each.opts}
    for script in [*ROOT.glob("scripts/*"), *ROOT.glob("examples/*"), *ROOT.glob("tests/simulated_card/*")]:
        flags |= set(re.findall(r'"(--[a-z-]+)"', script.read_text("utf-8")) if script.is_file() else ())
    assert set(shown(r"`(--[a-z-]+)[ `]")) - flags == set()


def test_the_settings():
    """Those of `model` are checked with the members of a RewardModel."""
    assert set(shown(r"`((?:lora|freeze|data|loss|train)\.(?!\w*(?:py|jsonl?)\b)\w+)")) <= set(known_keys())


@pytest.mark.slow
def test_the_members_of_what_the_library_returns(tmp_path):
    old, events = unpack("v1", tmp_path), []
    run = lora_rm.train(output=old / "run", resume=True, callbacks=[events.append])
    model = lora_rm.RewardModel.from_pretrained(run.adapter)
    store = lora_rm.load_data(model, old / "pairs.jsonl").train
    objects = {
        "run": run,
        "event": events[0],
        "model": model,
        "store": store,
        "step": next(lora_rm.iterate_steps(store, batch_size=2)),
        "scorer": lora_rm.Scorer.of(model),
        "reward": lora_rm.reward_function(run.adapter),
    }
    others = r"yaml|py|jsonl?|safetensors|custom_\w+|predict"  # Files, and other programs' names.
    members = shown(rf"(?<![\w/.+-])({'|'.join(objects)})\.(?!(?:{others})\b)([a-z_]+)")
    missing = {f"{name}.{member}" for name, member in members if not hasattr(objects[name], member)}
    assert missing - set(known_keys()) == set()


@pytest.mark.slow
@pytest.mark.parametrize("page", JSON_TABLES)
def test_the_json_that_commands_write(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(unpack(VERSIONS[-1], tmp_path))
    headings, commands = JSON_TABLES[page]
    written = set()
    for command in commands:
        result = cli(*command.split())
        assert result.code == 0, result.err
        written |= keys(json.loads(result.out if "--json" in command else result.out.splitlines()[0]))
    promised = names("".join(row[heading] for heading in headings for row in table(page, heading)))
    assert promised - written - {"benchmark"} == set()  # That one needs the Hub.


@pytest.mark.slow
def test_the_routes(tmp_path):
    bodies = {
        "/v1/score": {"prompt": "a", "responses": ["b"]},
        "/get_reward": {"query": ["a"]},
        "/v1/score/evaluation": {"messages": ["a"]},
        "/classify": {"input": "a"},
    }
    with serving(lora_rm.load(unpack(VERSIONS[-1], tmp_path) / "run")) as client:
        api = client.get("/openapi.json").json()
        for row in table("docs/serving.md", "Route"):
            method, path = re.match(r"`(\w+) (\S+)`", row["Route"]).groups()
            reply = client.request(method, path, json=bodies.get(path)).raise_for_status()
            if fields := names(row["Reply"]):
                assert fields <= keys(reply.json()), path
            if method == "POST":
                schema = api["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
                request = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
                assert names(row["Request"]) <= set(request["properties"]), path


def test_importing_the_package_and_asking_for_help_load_nothing_heavy():
    code = """
import sys, lora_rm
from lora_rm.cli.app import app
assert "pydantic" not in sys.modules  # Later, typer may import it to parse arguments, in a tenth of a second.
for command in app.registered_commands:
    app([command.name, "--help"], standalone_mode=False)
print(lora_rm.DataError, dir(lora_rm))
sys.exit(str({"torch", "numpy", "transformers"} & set(sys.modules) or "") or None)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "--resume" in result.stdout
