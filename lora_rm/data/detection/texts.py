"""Propose where a file's responses and its prompt are."""

import re
from dataclasses import replace
from itertools import takewhile
from statistics import median
from typing import Any

from lora_rm.data import names
from lora_rm.data.detection.sample import Sample, choose, text_in
from lora_rm.data.formats.mapping import Columns, Mapping, ask, column_settings
from lora_rm.data.formats.messages import as_side, is_conversation, parse_transcript, up_to_message
from lora_rm.data.formats.values import Ambiguous, is_object, leaves, lookup
from lora_rm.text.values import Malformed, decode

_MARKS = (
    tuple("abcdefghijklmnop"),
    ("left", "right"),
    tuple(map(str, range(64))),
    tuple(map(str, range(1, 65))),
    ("first", "second", "third"),
    ("one", "two", "three"),
)
_SPELLINGS = ("{stem}{mark}", "{mark}{stem}", "model{mark}{stem}", "{stem}{mark}text")
_MAY_BE_REFERENCE = ("answer", "solution", "summary", "output", "text")
_FROM_A_MODEL = re.compile(r".+(answer|output|response|reply|generation|completion|prediction)|pred.*")
_ASIDE = re.compile(
    r"^(ref|gold|expect|correct|target|ground|ideal|true)|comment|note|reason|rationale|explanation|justif"
    r"|feedback|critique|remark|title|topic|categor|subject|source|article|document|evidence"
    r"|\b(date|time(stamp)?|name|model|by|at)$"
)
"""In the name of a text that is no model's response."""
_POINTER = re.compile(r".*(message|msg|reply|response)(id|index|idx)")
_SENTENCE = 40


def find_pair(sample: Sample, mapping: Mapping) -> Mapping | None:
    found = []
    for good, bad in names.SIDES:
        for column in sorted(sample.columns, key=len):
            name = sample.name_of(column)
            if good in name and name.replace(good, "", 1) in ("", *names.NOUNS):
                found += [(column, other) for other in sample.called([name.replace(good, bad, 1)])]
    if mapping["chosen"] or mapping["rejected"]:  # The other side may go by any of its names.
        chosen, rejected = (
            mapping[role] or mapping.free(sample.called(name for side in sides for name in _with_nouns(side)))
            for role, sides in zip(("chosen", "rejected"), zip(*names.SIDES, strict=True), strict=True)
        )
        found = list(zip(chosen[:1], rejected[:1], strict=False))
    else:
        found = [pair for pair in found if not _describes_other_columns(sample, mapping, *pair)]
    if not found:
        return None
    offers = [{"chosen": [good], "rejected": [bad]} for good, bad in found]
    mapping = replace(mapping, shape="pair").with_columns(choose("the pair", offers, sample.say_the_same))
    return _with_lists(sample, mapping)


def _describes_other_columns(sample: Sample, mapping: Mapping, good: str, bad: str) -> bool:
    """Columns named like a pair may only hold `A`, a flag, a count, a model's name or reference answers."""
    values, is_chosen = sample.values(good), "chosen" in sample.name_of(good)
    is_short = not any(isinstance(value, list | dict) or len(str(value)) >= _SENTENCE for value in values)
    if several := _several(sample, mapping):
        listed = sample.entries(replace(mapping, shape="choice").with_columns(several[0]))
        copies = (
            row[good] in own and len(str(row[good])) > 1
            for row, own in zip(sample.rows, listed, strict=True)
            if good in row
        )
        return not any(copies) and (is_short or not is_chosen)
    if not (values and is_short):
        return False
    words = [str(value).casefold() for value in values + sample.values(bad)]
    marks = "true|false" if is_chosen else r"true|false|x|\d+(\.0)?"
    if all(re.fullmatch(marks, word) for word in words) and sample.called(names.RESPONSE):
        return True
    if all(sample.called(_with_nouns(names.plain(word))) for word in words):
        return True
    others = [each for each in sample.columns if sample.name_of(each) not in (*names.PROMPT, *names.OPTIONAL)]
    sentences = [
        each for each in others if any(len(text_in(value)) >= _SENTENCE for value in sample.values(each))
    ]
    has_texts = sample.called(_with_nouns(sample.name_of(good))[1:])
    return bool(has_texts) or (sample.name_of(good) == "winner" and len(sentences) > 1)


def _with_nouns(name: str) -> list[str]:
    return [name, *(joined for noun in names.NOUNS for joined in (name + noun, noun + name))]


def _with_lists(sample: Sample, mapping: Mapping) -> Mapping:
    """Either side may list several responses. In a table, such a cell may as well be the text of one."""
    if mapping.format:
        return mapping
    columns = [sample.values(column) for column in (*mapping["chosen"], *mapping["rejected"])]
    if any(_is_several(value) for values in columns for value in values):
        return replace(mapping, format="best_of_n")
    in_cells = any(values and all(_is_several(decode(value)) for value in values) for values in columns)
    if not (in_cells and sample.tabular) or sample.scoring:
        return mapping
    if sample.has("num_correct"):  # As in RewardBench 2.
        return replace(mapping, format="best_of_n")
    question = "the cells look like lists. Each may list several responses, or be the text of one."
    raise ask(question, [{"data.format": "best_of_n"}, {"data.format": "pairs"}])


def _is_several(value: object) -> bool:
    return (
        isinstance(value, list) and bool(value) and (isinstance(value[0], str) or is_conversation(value[0]))
    )


def find_several(sample: Sample, mapping: Mapping) -> Mapping | None:
    mapping = replace(mapping, shape="choice")
    if not mapping["responses"]:
        if not (offers := _several(sample, mapping)):
            return None
        mapping = mapping.with_columns(choose("the responses", offers, sample.say_the_same))
    objects = [each for entries in sample.entries(mapping) for each in entries if is_object(each)]
    if objects and not mapping["response"]:
        return mapping.with_columns({"response": [_text_field(objects[0], names.NOUNS, {"response": ""})]})
    return mapping


def _several(sample: Sample, mapping: Mapping) -> list[Columns]:
    """Columns such as `response_a` and `response_b`, and those that list responses or key them by model."""
    found = [columns for stem in names.SIDE_STEMS if (columns := _side_columns(sample, stem))]
    for column in mapping.free(sample.called((*names.RANKED, *names.RESPONSES, *names.RESPONSE))):
        name, values = sample.name_of(column), sample.values(column)
        is_plural = name not in names.RESPONSE
        values = [*map(decode, values)] if is_plural or (sample.tabular and not sample.scoring) else values
        is_list = [isinstance(value, list) and not is_conversation(value) for value in values]
        is_keyed = [
            is_object(v) and len(v) > 1 and not {*map(names.plain, v)} & {*names.NOUNS} for v in values
        ]
        if name in ("choices", "answers") and sample.scoring and sample.called(names.SINGLE[:3]):
            continue  # A question's options or its references, beside the response to score.
        if (is_plural and any(is_list + is_keyed)) or (values and all(is_list)):
            found.append([column])
    found = found or [_side_columns(sample, "")]
    return [{"responses": columns} for columns in found if columns]


def _side_columns(sample: Sample, stem: str) -> list[str]:
    for marks in _MARKS if stem else _MARKS[:2]:
        for spelling in _SPELLINGS if stem else ("{mark}",):
            found = list(
                takewhile(bool, (sample.called([spelling.format(stem=stem, mark=m)]) for m in marks))
            )
            if len(found) < 2:
                continue
            if repeated := [columns for columns in found if len(columns) > 1]:
                raise Ambiguous(f"the columns {repeated[0]} have the same name. Set data.columns.responses.")
            return [columns[0] for columns in found]
    return []


def find_single(sample: Sample, mapping: Mapping) -> Mapping | None:
    mapping = replace(mapping, shape="labelled")
    if mapping["response"]:
        return mapping
    found = mapping.free(sample.called(names.SINGLE))
    if found:
        found += _rival_responses(sample, mapping, found)
    found = _filled(sample, found) or mapping.free(sample.called(names.CONVERSATION))
    if found and any(map(_is_text, sample.values(found[0]))):  # Beside a text, a bare number is no rival.
        found = [each for each in found if any(map(_is_text, sample.values(each)))]
    if not found:
        return None
    return mapping.with_columns(
        choose("the response", [{"response": [c]} for c in found], sample.say_the_same)
    )


def _rival_responses(sample: Sample, mapping: Mapping, found: list[str]) -> list[str]:
    """Those named like a model's. Beside an `answer`, which may be the reference, any text is one."""
    others = mapping.free(sample.matching(_FROM_A_MODEL))
    prompts = mapping["prompt"] or sample.called(names.PROMPT)
    if prompts and sample.name_of(found[0]) in _MAY_BE_REFERENCE:
        others += unused_texts(
            sample, mapping.with_columns({"prompt": prompts}).with_optional(sample.columns)
        )
    return [
        each for each in dict.fromkeys(others) if each not in found and not _ASIDE.search(names.words(each))
    ]


def unused_texts(sample: Sample, mapping: Mapping) -> list[str]:
    """The columns without a role that hold sentences, and not a few categories."""
    found = []
    outer = {path.partition(".")[0] for path in mapping.paths()}
    for column in mapping.free(sample.columns) if mapping.format != "holdout" else ():
        texts = [text_in(value) for value in sample.values(column)]
        sentences = {text for text in texts if _is_text(text) and (" " in text or not text.isascii())}
        is_long = any(len(text) >= _SENTENCE for text in sentences)
        is_listed = any(isinstance(value, list) for value in sample.values(column))
        if column not in outer and (is_long or (is_listed and sentences) or 2 * len(sentences) > len(texts)):
            found.append(column)
    return found


def _filled(sample: Sample, columns: list[str]) -> list[str]:
    return [column for column in columns if sample.values(column)] or columns[:1]


def _is_text(value: object) -> bool:
    return any(map(str.isalpha, text_in(value))) and text_in(value).casefold() not in ("true", "false")


def with_prompt(sample: Sample, mapping: Mapping) -> Mapping:
    """Also reaches into the objects that hold the texts."""
    entries = sample.entries(mapping)
    if "prompt" not in mapping.columns:
        mapping = mapping.with_columns(_find_prompt(sample, mapping, entries))
    mapping = _unwrapped(sample, mapping)
    prompt, sides = mapping.column("prompt"), mapping["responses"]
    if prompt and len(sides) > 1 and mapping.format in (None, "verdict"):
        rows = [[decode(lookup(row, column)) for column in (prompt, *sides)] for row in sample.rows]
        if 2 * sum(all(map(_lists_turns, cells)) for cells in rows) >= len(rows):
            return replace(mapping, format="arena_csv")
    for column in mapping.free(sample.called(["context"])):
        if any(is_conversation(decode(value)) for value in sample.values(column)):
            return mapping.with_columns({"history": [column]} | mapping.columns)
    return mapping


def with_rated_reply(sample: Sample, mapping: Mapping) -> Mapping:
    """A log may hold the whole chat, and name the message that was rated."""
    column = mapping.column("response") if mapping.shape == "labelled" else None
    chats = [decode(lookup(row, column)) for row in sample.rows] if column else []
    if not any(is_conversation(chat) and len(chat) > 2 for chat in chats):
        return mapping
    paths = dict.fromkeys(path for row in sample.rows for path, _ in leaves(row))
    pointers = [path for path in paths if _POINTER.fullmatch(names.plain(path))]
    for path in mapping.columns.get("turn", pointers):
        if any(up_to_message(chat, lookup(row, path)) for chat, row in zip(chats, sample.rows, strict=True)):
            return replace(mapping.with_columns({"turn": [path]}), turn_is_id=True)
    indices = [path for path in pointers if not names.plain(path).endswith("id")]
    if indices and "turn" not in mapping.with_optional(sample.columns).columns:
        raise ask(
            f"{indices[0]!r} may say which message was rated. Cut the chat there in a data.format function, "
            "or say that the label is on its last reply.",
            [{"data.columns.turn": None}],
        )
    return mapping


def _lists_turns(cell: object) -> bool:
    return isinstance(cell, list) and all(isinstance(turn, str | None) for turn in cell)


def _find_prompt(sample: Sample, mapping: Mapping, entries: list[list[Any]]) -> Columns:
    found = _filled(sample, mapping.free(sample.called(names.PROMPT)))
    if any(_holds_prompt(value) for values in entries for value in values):
        return {"prompt": found[:1]} if found else {}
    others = [
        each for each in mapping.with_optional(sample.columns).free(sample.columns) if each not in found[:1]
    ]
    others = [each for each in others if any(map(_may_be_prompt, sample.values(each)))]
    if not found:
        if any(entries) and (
            others or mapping.shape != "pair"
        ):  # A pair's texts may begin with their prompt.
            offers = [{"data.columns.prompt": column} for column in (*others[:3], None)]
            raise ask(f"no prompt was found among the columns {sample.columns!r:.300}.", offers)
        return {}
    mapping = mapping.with_columns({"prompt": found[:1]})
    rivals = mapping.free(mapping.without("input").with_optional(sample.columns).free(found[1:]))
    is_labelled = mapping.shape == "labelled" and not sample.scoring
    if (rivals or is_labelled) and _quotes_responses(sample, found[0], entries):
        quoted = [c for c in others if sample.say_the_same({"prompt": found[:1]}, {"prompt": [c]})]
        offers = [{"data.columns.prompt": column} for column in dict.fromkeys([*rivals, *quoted, found[0]])]
        raise ask(f"{found[0]!r} quotes the response, as an instruction to a judge would.", offers)
    rivals = [each for each in rivals if not sample.say_the_same({"prompt": found[:1]}, {"prompt": [each]})]
    if rivals:
        offers = [{"data.columns.prompt": column} for column in (found[0], *rivals)]
        joined = column_settings({"prompt": found[:1], "input": rivals})
        raise ask("the prompt may be in several places, or in all of them.", [*offers, joined])
    return {"prompt": found[:1]}


def _holds_prompt(value: object) -> bool:
    """Whether a response is a whole conversation."""
    try:
        side = as_side(decode(value) if is_conversation(decode(value)) else value, "")
    except Malformed:
        return False
    if isinstance(side, str):
        return bool(parse_transcript(side))
    return bool(side) and side[0]["role"] != "assistant"


def _may_be_prompt(value: object) -> bool:
    is_sentence = isinstance(value, str) and (" " in value.strip() or not value.isascii())
    return is_sentence or isinstance(value, list | dict)


def _quotes_responses(sample: Sample, column: str, entries: list[list[Any]]) -> bool:
    """A short answer may well be a part of its question."""
    rows = [(decode(row.get(column)), own) for row, own in zip(sample.rows, entries, strict=True)]
    texts = [(prompt, text_in(value)) for prompt, own in rows for value in own if isinstance(prompt, str)]
    return (
        bool(texts)
        and all(text in prompt for prompt, text in texts)
        and median(len(t) for _, t in texts) >= 12
    )


def _unwrapped(sample: Sample, mapping: Mapping) -> Mapping:
    """Reach into objects such as `{"question": "..."}`. A cell that spells one may be the text itself."""
    sides = {"pair": ("chosen", "rejected"), "labelled": ("response",)}.get(mapping.shape, ())
    inner: Columns = {}
    doubtful: Columns = {}
    for role in ("prompt", *sides):
        column, aliases = mapping.column(role), names.PROMPT if role == "prompt" else names.NOUNS
        values = sample.values(column) if column else []
        if not (column and values and all(is_object(decode(value)) for value in values)):
            continue
        fields = decode(values[0])
        passages = [key for key in fields if names.plain(key) in names.PASSAGES and len(fields) > 1]
        own = {key: value for key, value in fields.items() if key not in passages}
        is_of_a_call = names.plain(column) in ("inputs", "outputs")
        is_named = len(own) == 1 and names.plain(*own) in aliases and (role == "prompt" or "prompt" in inner)
        if isinstance(values[0], str) and not (is_named or (is_of_a_call and len(own) == 1)):
            doubtful[role] = [f"{column}.{_text_paths(own, aliases)[0]}"]
            continue
        prefixes = {each: f"{mapping.column(each)}." for each in ([role] if role == "prompt" else sides)}
        inner[role] = [f"{column}.{_text_field(own, aliases, prefixes)}"]
        if role == "prompt" and passages and "input" not in mapping.columns:
            inner["input"] = [f"{column}.{key}" for key in passages]
    # Beside a label, JSON may be a logged call's result. If only the reply is JSON, that may be the task.
    if "response" in doubtful and not (sample.scoring or mapping.named >= doubtful.keys()):
        is_single = len(decode(sample.values(mapping["response"][0])[0])) == 1
        if is_single or "prompt" in doubtful or "prompt" in inner:
            offers = [column_settings(doubtful), column_settings({role: mapping[role] for role in doubtful})]
            raise ask("the response holds JSON, which may wrap the text or be it.", offers)
    return mapping.with_columns(inner)


def _text_paths(value: dict[str, Any], aliases: tuple[str, ...]) -> list[str]:
    """Where an object may have its text, the longest first. Fields that say the same count once."""
    fields, aliases = dict(leaves(value)), (*aliases, "content", "message", "value", "text", "fulltext")
    if isinstance(lookup(value, "choices.0.message"), dict):  # A reply of OpenAI's API.
        return ["choices.0.message"]
    by_text: dict[str, str] = {}
    for path in [path for path in fields if names.plain(path) in aliases] or fields:
        by_text.setdefault(text_in(fields[path]), path)
    return [by_text[text] for text in sorted(by_text, key=len, reverse=True)]


def _text_field(value: dict[str, Any], aliases: tuple[str, ...], prefixes: dict[str, str]) -> str:
    """The path of the text in an object such as `{"model": "m1", "answer": "..."}`."""
    paths = _text_paths(value, aliases)
    if len(paths) == 1:
        return paths[0]
    offers = [
        {f"data.columns.{role}": start + path for role, start in prefixes.items()} for path in paths[:3]
    ]
    raise ask(f"the text is in an object with the fields {[*dict(leaves(value))]!r:.200}.", offers)
