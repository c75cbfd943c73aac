import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from transformers import AutoTokenizer

from lora_rm.config.loading import load_config
from lora_rm.config.model import ModelSettings
from lora_rm.data.store import prepare_data
from lora_rm.errors import DataError
from lora_rm.records import prompt_key
from lora_rm.text.encoding import ConversationEncoder, EncodingSettings
from lora_rm.text.tokenizer import PLAIN_TEMPLATE, byte_tokenizer, load_encoder


class Counting(ConversationEncoder):
    def __init__(self, template=PLAIN_TEMPLATE):
        super().__init__(byte_tokenizer(template), EncodingSettings(style="chat", digest=template), 4096)
        self.encoded = 0

    def encode(self, conversations, max_length=None):
        self.encoded += len(conversations)
        return super().encode(conversations, max_length)


def pairs(numbers, **more):
    return [{"prompt": f"Q{n}", "chosen": f"good {n}", "rejected": "bad", **more} for n in numbers]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def prepare(train, encoder=None, seed=0, **settings):
    config = load_config(None, {"data": {"train": train, **settings}})
    return prepare_data(config.data, encoder or Counting(), seed)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LORA_RM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "pairs.jsonl", pairs(range(20)))


def test_held_out_records_match_the_comparisons_and_their_tokens(file, tmp_path):
    rankings = [
        {"prompt": f"Q{n}", "responses": ["a", "bb", "ccc"], "scores": [1, 3, 2]} for n in range(15, 25)
    ]
    encoder = Counting()
    data = prepare([file, write(tmp_path / "ranked.jsonl", rankings)], encoder, eval_fraction=0.4)
    flat = [(record, comparison) for record in data.eval_records() for comparison in record.comparisons]
    assert (len(data.train) + len(data.eval), set(data.eval.comparisons["source"])) == (50, {0, 1})
    for (record, comparison), row in zip(flat, data.eval.comparisons, strict=True):
        expected = encoder.encode(record.conversations())
        for side in ("chosen", "rejected"):
            stored, own = data.eval.sequence(row[side]), getattr(comparison, side)
            assert stored.ids.tolist() == expected[own].ids.tolist()
            assert stored.response_start == expected[own].response_start
            assert data.eval.response_chars[row[side]] == len(record.responses[own][0]["content"])
        assert (record.source, record.row) == (data.eval.source_names[row["source"]], row["row"])
        assert row["prompt"] == prompt_key(record.prompt)
        assert row["prompt"] not in data.train_prompt_keys


def test_labels_are_kept_exactly():
    row = prepare(pairs([1], margin=0.1, weight=0.3, probability=0.7)).train.comparisons[0]
    assert (row["margin"], row["weight"], row["probability"]) == (0.1, 0.3, 0.7)


def test_equal_sequences_share_an_id_across_rows_and_sources():
    first = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in ("ab", "bc")]
    store = prepare([first, [{"prompt": "Q", "chosen": "a", "rejected": "c"}]], eval_fraction=0).train
    assert store.comparisons[["chosen", "rejected", "source"]].tolist() == [(0, 1, 0), (1, 2, 0), (0, 2, 1)]
    assert len(set(store.comparisons["record"])) == len(store.lengths) == 3


def test_cut_and_identical_pairs_are_counted(caplog):
    long = "x" * 100
    rows = [*pairs([1]), {"prompt": "Q", "chosen": long + "a", "rejected": long + "b"}]
    data = prepare([*rows, {"prompt": "Q", "chosen": long, "rejected": "b"}], max_length=64, eval_fraction=0)
    counts = json.loads(json.dumps(data.counts()))
    assert (counts["train"]["comparisons"], counts["train"]["truncated"], counts["eval"]) == (2, 1, None)
    assert counts["sources"]["<train rows>"]["dropped"] == {"identical after encoding": 1}
    assert "dropped 1 comparisons" in caplog.text
    with pytest.raises(DataError, match=r"data\.max_length=64"):
        prepare(rows[1:], max_length=64)


def test_a_row_that_the_template_refuses_is_named_or_counted(file):
    template = "{% if messages[0].content == 'Q6' %}{{ raise_exception('no') }}{% endif %}" + PLAIN_TEMPLATE
    with pytest.raises(DataError, match=r"pairs\.jsonl, row 7: .*on_error=skip"):
        prepare(file, Counting(template))
    data = prepare(file, Counting(template), on_error="skip", eval_fraction=0)
    assert (len(data.train), data.dropped[file]) == (19, {"refused by the chat template": 1})


def test_one_prompt_cannot_be_split(caplog):
    assert prepare(pairs([1])).eval is None
    assert re.search(r"WARNING.*data\.eval", caplog.text)


def test_a_second_run_encodes_nothing_and_says_the_same(file, caplog):
    caplog.set_level(logging.INFO, "lora_rm")
    first, said, encoder = prepare(file), list(caplog.messages), Counting()
    caplog.clear()
    second = prepare(file, encoder)
    assert (second.fingerprint, second.counts(), caplog.messages) == (first.fingerprint, first.counts(), said)
    others = [prepare(file, encoder, seed=1), prepare({"path": file, "weight": 2}, encoder)]
    assert encoder.encoded == 0
    assert first.fingerprint not in [other.fingerprint for other in others]


def test_whatever_changes_the_tokens_or_the_labels_misses_the_cache(file, tmp_path):
    swapped = {"chosen": "rejected", "rejected": "chosen"}
    found = [
        prepare(file),
        prepare(file, max_length=28),
        prepare(file, max_rows=10),
        prepare(file, columns=swapped),
        prepare({"path": file, "columns": swapped, "max_rows": 10}),
        prepare(file, Counting("!" + PLAIN_TEMPLATE)),
        prepare(file, format=lambda row: row | {"rejected": "one"}),
        prepare(file, format=lambda row: row | {"rejected": "two"}),
        prepare(write(tmp_path / "pairs.jsonl", pairs(range(20), margin=1))),
    ]
    assert len({data.fingerprint for data in found}) == len(found)
    assert prepare(pairs(range(20))).fingerprint == found[0].fingerprint


@pytest.mark.parametrize("name", ["tokens", "index.json"])
def test_a_damaged_entry_is_built_again(file, cache, name):
    expected = prepare(file).train.sequence(9).ids
    next(cache.glob(f"*/{name}")).write_bytes(b"\0" * 8)
    assert np.array_equal(prepare(file).train.sequence(9).ids, expected)


@pytest.mark.parametrize("name", ["tokens", "sequences", "judgments", "records.arrow"])
def test_damage_that_keeps_the_size_is_noticed(file, cache, name, caplog):
    prepare(file)
    path = next(cache.glob(f"*/{name}"))
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))
    prepare(file)
    assert path.read_bytes() == whole
    assert "are damaged" in caplog.text


def test_a_tokenizers_options_are_part_of_the_key(backbone, tmp_path):
    rows, found = pairs(range(4), rejected="Odd <|endoftext|> text."), []
    for split in (False, True):
        folder = shutil.copytree(backbone, tmp_path / str(split))
        AutoTokenizer.from_pretrained(backbone, split_special_tokens=split).save_pretrained(folder)
        encoder = load_encoder(ModelSettings(name=str(folder)))
        store = prepare(rows, encoder).train
        found.append(store.sequence(1).ids.tolist())
        assert found[-1] == encoder.encode(next(store.records()).conversations())[1].ids.tolist()
    assert found[0] != found[1]


def test_the_entries_used_longest_ago_make_room(cache, monkeypatch):
    first, second, third = (pairs(range(start, start + 20)) for start in (100, 200, 300))
    prepare(first)
    size = sum(file.stat().st_size for file in cache.glob("*/*"))
    monkeypatch.setattr("lora_rm.data.cache.MAX_BYTES", 2.5 * size)
    in_use = prepare(second).train
    (cache / "mine").mkdir()
    for folder in cache.iterdir():
        os.utime(folder, (0, 0))
    prepare(first)
    prepare(third)
    encoder = Counting()
    for rows in (first, third):
        prepare(rows, encoder)
    assert (encoder.encoded, len(list(cache.glob("*/tokens"))), (cache / "mine").exists()) == (0, 2, True)
    assert np.array_equal(in_use.sequence(3).ids, prepare(second).train.sequence(3).ids)


def test_a_cache_that_cannot_be_written_is_done_without(file, cache, caplog):
    cache.parent.touch()
    assert len(prepare(file).train.sequence(0).ids)
    assert "LORA_RM_CACHE" in caplog.text


def test_a_file_that_changes_while_it_is_read_is_not_cached(file, tmp_path, cache):
    class Appending(Counting):
        def encode(self, *arguments):
            write(tmp_path / "pairs.jsonl", pairs(range(21)))
            return super().encode(*arguments)

    with pytest.raises(DataError, match="changed"):
        prepare(file, Appending())
    assert not list(cache.glob("*/tokens"))


STALLED = """
import sys
from tests.data.test_store import Counting, prepare

class Stalled(Counting):
    def encode(self, *arguments):
        print("encoding", flush=True)
        sys.stdin.read()

prepare(sys.argv[1], Stalled())
"""


@pytest.mark.slow
def test_one_of_those_waiting_takes_over_from_a_killed_process(file, cache, pytestconfig):
    encoders, found = [Counting() for _ in range(3)], []
    threads = [threading.Thread(target=lambda e=e: found.append(prepare(file, e))) for e in encoders]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": pytestconfig.rootpath}
    with subprocess.Popen([sys.executable, "-c", STALLED, file], **pipes) as child:
        assert child.stdout.readline().strip() == b"encoding"
        for thread in threads:
            thread.start()
        threads[0].join(0.3)
        assert not found
        assert len(list(cache.glob("*.partial"))) == 1
        child.kill()
    for thread in threads:
        thread.join()
    assert sorted(encoder.encoded for encoder in encoders) == [0, 0, 40]
    assert [len(data.train) for data in found] == [18] * 3
    assert not list(cache.glob("*.partial"))
