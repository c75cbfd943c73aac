"""Propose where a file's judgments are, what their numbers mean, and which way they point."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from lora_rm.config.data import Source
from lora_rm.data import names
from lora_rm.data.detection.sample import Sample, choose
from lora_rm.data.formats.applying import RowReader
from lora_rm.data.formats.mapping import LABEL_ROLES, Columns, Mapping, Shape, ask, marks_of
from lora_rm.data.formats.marks import WORDS, Mark, marks_in
from lora_rm.data.formats.values import Ambiguous, Fields, NoLabels, canonical, is_object, lookup, votes_in
from lora_rm.data.formats.verdicts import NUMBER, Verdicts, needs_convention, short_form
from lora_rm.data.report import ReadReport
from lora_rm.data.scales import off_the_scale
from lora_rm.errors import DataError
from lora_rm.text.values import decode, is_blank

_ROLES_OF = {
    "verdict": ("winner", "votes"),
    "rated": ("scores", "score"),
    "ranking": ("ranks", "rank", "order"),
}
_COUNTS = ("winnermodel", "winner", "votes", "wins", "better", "isbetter")
_PAIRWISE = re.compile(r"""\[?\{["']selected["']: ?["'](left|right)""")
_TURNED = ((1, "bad"), (1, 0), (0, "good"), (0, 1))
_BY_PEOPLE = re.compile("(human|expert|gold|manual|final|true)(label|rating|score|grade|verdict|feedback)")
_NO_JUDGMENT = re.compile(
    r"\b(id|idx|index|no|num|number|n|row|turn|step|round|batch|rank|position|fold|seed|version|year|month|day"
    r"|hour|age|time|ms|seconds|latency|duration|cost|price|tokens?|words|chars|len|length|count|weight|margin"
    r"|probability|temperature|top ?[pk]|unnamed|review doubt)\d*\b"
)


def judge_pair(sample: Sample, mapping: Mapping) -> Mapping:
    """Scores beside a pair can make it a tie."""
    if len(mapping["scores"]) not in (0, 2):
        raise Ambiguous("data.columns.scores takes the chosen and the rejected response's columns.")
    if "scores" in mapping.columns or mapping.format == "best_of_n":
        return mapping
    kind = "(avg|mean|gpt|overall|rm)?(score|rating|reward)"
    for good in sample.matching(f"chosen{kind}|{kind}chosen"):
        if bad := sample.called([sample.name_of(good).replace("chosen", "rejected")]):
            return mapping.with_columns({"scores": [good, bad[0]]})
    return mapping


def judge_several(sample: Sample, mapping: Mapping) -> Mapping:
    entries = sample.entries(mapping)
    if any(_is_inside(entries, name) for name in mapping["attributes"]):
        return replace(mapping, shape="scored")
    if not any(map(sample.has, mapping["attributes"])):
        mapping = mapping.without("attributes")
    for path in (*mapping["score"], *mapping["rank"]):
        if not _is_inside(entries, path):
            raise NoLabels(f"no response has a field {path!r}.")
    if not any(mapping[role] for role in (*LABEL_ROLES, "probability")):
        if mapping.format == "best_first" or sample.name_of(mapping["responses"][0]) in names.RANKED:
            return replace(mapping, shape="scored", format="best_first")
        mapping = mapping.with_columns(_find_judge(sample, mapping, entries))
    for column in (*mapping["attributes"], *(() if "winner" in mapping.named else mapping["winner"][:1])):
        if _is_one_number_each(sample, column, entries):
            offers = [{f"data.columns.{role}": column} for role in ("scores", "ranks", "winner")]
            raise ask(
                f"{column!r} has a number for each response: a score, a rank or one annotator's vote.", offers
            )
    return _with_conventions(sample, replace(mapping, shape=_shape_of(mapping.columns)), entries)


def _shape_of(columns: Columns) -> Shape:
    return "scored" if any(map(columns.get, (*_ROLES_OF["rated"], *_ROLES_OF["ranking"]))) else "choice"


def _is_inside(entries: list[list[Any]], path: str) -> bool:
    return any(is_object(decode(each)) and lookup(each, path) is not None for own in entries for each in own)


def _verdict_offers(sample: Sample, mapping: Mapping) -> Iterator[Columns]:
    for column in sorted(mapping.free(sample.called(names.WINNER)), key=lambda each: not sample.values(each)):
        yield {"winner": [column]}
    for column in sample.columns:  # Label Studio's flat exports name it after the user's own tag.
        if any(_PAIRWISE.match(str(value)) for value in sample.values(column)):
            yield {"winner": [column]}
    voters = mapping.free(sample.matching(names.RATERS))
    numbered = sample.matching(r"(vote|label|verdict)\d+")
    if not voters and len(numbered) != len(mapping["responses"]):  # Or each is about one response.
        voters = numbered
    if len(voters) > 1:
        yield {"winner": voters}
    ties = sample.called(("winnertie", "votestie", "tievotes", "ties", "tie"))
    for columns in _column_each(sample, mapping, _COUNTS):
        if len(columns) == 2:
            yield {"votes": columns + ties[:1]}


def _keys_inside(entries: list[list[Any]]) -> list[str]:
    return [*dict.fromkeys(str(key) for own in entries for each in own if is_object(each) for key in each)]


def _score_offers(sample: Sample, mapping: Mapping, entries: list[list[Any]]) -> Iterator[Columns]:
    keys = _keys_inside(entries)
    for role, singular, plural in (("score", names.SCORE, names.SCORES), ("rank", ("rank",), ("ranks",))):
        yield from ({f"{role}s": columns} for columns in _column_each(sample, mapping, singular))
        for column in sample.called((*plural, *singular)):
            is_listed = any(isinstance(decode(value), list) for value in sample.values(column))
            if is_listed or sample.name_of(column) in plural:
                yield {f"{role}s": [column]}
        yield from ({role: [key]} for name in singular for key in keys if names.plain(key) == name)
    for column in sample.called(("ranking", "preferenceorder", "rankorder", "order")):
        yield {"order": [column]}


def _find_judge(sample: Sample, mapping: Mapping, entries: list[list[Any]]) -> Columns:
    """Two judgments are rivals if they ever name opposite winners."""
    roles = {*_ROLES_OF.get(mapping.format or "", LABEL_ROLES)} - mapping.columns.keys()
    offers = [*_verdict_offers(sample, mapping), *_score_offers(sample, mapping, entries)]
    offers = [each for each in offers if each.keys() <= roles and sample.scored.isdisjoint(*each.values())]
    if not offers:
        raise NoLabels(
            f"the responses are in {mapping['responses']}, and no column is known to say which is better. "
            "Name it with data.columns.winner, data.columns.scores or data.columns.ranks (data.columns.score "
            "for a field inside each response), or set data.format=best_first if their order says it."
        )

    def wins(offer: Columns) -> set[tuple[int, int, int]]:
        trial = replace(mapping, shape=_shape_of(offer)).with_columns(offer)
        rows = sample.each_row(_with_conventions(sample, trial, entries), _compare)
        return {
            (row, c.chosen, c.rejected) for row, found in enumerate(rows) for c in found or () if not c.is_tie
        }

    def agree(one: Columns, other: Columns) -> bool:
        return wins(one).isdisjoint((row, loser, winner) for row, winner, loser in wins(other))

    if "score" in roles:
        offers += [{"score": [key]} for key in _keys_inside(entries) if names.plain(key) in names.THUMB]
    return choose("the judgment", offers, agree)


def _compare(reader: RowReader, fields: Fields) -> Any:
    return reader.compare(fields, [value for _, value in reader.entries(fields)])


def _column_each(sample: Sample, mapping: Mapping, stems: tuple[str, ...]) -> list[list[str]]:
    """Sets of one column for each response, such as `score_a`, `a_score` or `response_a_score`."""
    sides, found = mapping["responses"], []
    for stem in stems if len(sides) > 1 else ():
        for marks in (marks_of(sides), [*map(sample.name_of, sides)]):
            columns = [sample.called([stem + mark, mark + stem]) for mark in marks]
            if columns and all(columns):
                found.append([own[0] for own in columns])
    return found


def _is_one_number_each(sample: Sample, column: str, entries: list[list[Any]]) -> bool:
    """`labels: [0, 1, 0]` beside three responses marks the second, and is not two votes for the first."""
    rows = [(decode(lookup(row, column)), own) for row, own in zip(sample.rows, entries, strict=True)]
    lists = [(cell, own) for cell, own in rows if isinstance(cell, list) and cell and own]
    return bool(lists) and all(
        len(cell) == len(own)
        and all(needs_convention(canonical(value)) for value in cell if value is not None)
        for cell, own in lists
    )


def _with_conventions(sample: Sample, mapping: Mapping, entries: list[list[Any]]) -> Mapping:
    """Whether the verdicts copy the winner, or else where their numbers start, if the rows show it."""
    columns, verdicts = mapping["winner"] + mapping["attributes"], Verdicts(mapping, ReadReport())
    votes = [
        (canonical(vote), row, own)
        for row, own in zip(sample.rows, entries, strict=True)
        for column in columns
        for vote in votes_in(lookup(row, column))
        if not is_blank(vote) and canonical(vote) not in verdicts.given
    ]
    votes = [vote for vote in votes if short_form(vote[0]) not in ("tie", "skip")]
    if all(verdicts.by_key(text, row) is not None for text, row, _ in votes):
        return mapping
    if all(verdicts.by_name(*vote) is not None for vote in votes):
        worded = [(verdicts.by_wording(text, len(own)), text, row, own) for text, row, own in votes]
        if any(side is None and not needs_convention(text) for side, text, *_ in worded):
            return replace(mapping, winner_is_copy=True)
        for side, text, row, own in worded:  # The verdict may be A where response B is the letter A.
            if side not in (None, verdicts.by_name(text, row, own)):
                raise verdicts.undecided(text, columns[0])
    if any(NUMBER.fullmatch(text) and side >= 0 for text, side in verdicts.given.items()):
        return mapping
    found: dict[str, Any] = {}
    is_index = re.search("^choice$|index$|idx$", names.plain(columns[0])) or len(votes[0][2]) > 2
    if "".join(verdicts.marks).isdigit():  # The numbers name the columns. AlpacaEval writes a draw as 0.
        found = {"0": "tie"} if names.plain(columns[0]) == "preference" and sample.has("generator_1") else {}
    elif any(short_form(text) == str(len(own)) for text, _, own in votes):
        found = {"1": "first", "2": "second"}
    elif is_index and not verdicts.sides and any(text == "0" for text, *_ in votes):
        found = {"0": "first", "1": "second"}
    return replace(mapping, verdicts=found | mapping.verdicts)


def judge_single(sample: Sample, mapping: Mapping) -> Mapping:
    if not any(map(sample.has, mapping["attributes"])):
        mapping = mapping.without("attributes")
    if mapping["score"] or mapping["rank"] or mapping["attributes"]:
        return mapping
    found = mapping.free(sample.called((*names.SCORE, *names.THUMB, "rank")))
    if sample.has("HITId"):  # On Mechanical Turk, `Reward` is the worker's pay.
        found = [column for column in found if sample.name_of(column) != "reward"]
    found = [column for column in found if column not in sample.scored and _holds_labels(sample, column)]
    found += _rival_labels(sample, mapping, found[0]) if found else []
    offers = [{"rank" if sample.name_of(column) == "rank" else "score": [column]} for column in found]
    for raters in (sample.matching(names.RATERS), sample.matching(r"(rating|score|label|vote)\d+")):
        if not found and len(raters) > 1 and all(_is_a_raters(sample, mapping, c) for c in raters):
            offers.append({"score": raters})
    offers = [offer for offer in offers if offer.keys().isdisjoint(mapping.columns)]
    if not offers:
        raise NoLabels("no comparisons were found, and no labels.")

    def cells(offer: Columns) -> list[tuple[str, str]]:
        return [
            (role, canonical(row.get(each))) for role in offer for each in offer[role] for row in sample.rows
        ]

    return mapping.with_columns(choose("the label", offers, lambda one, other: cells(one) == cells(other)))


def _rival_labels(sample: Sample, mapping: Mapping, column: str) -> list[str]:
    """People's labels under any name, and thumbs beside a `score`, which a program may have given."""
    rivals = []
    for other in mapping.with_optional(sample.columns).free(sample.columns):
        name, marks = sample.name_of(other), _marks(sample, other)
        if name in (*names.SCORE, *names.THUMB) or other in sample.scored or not any(marks):
            continue
        thumbs = {mark.value if mark and mark.notation == "thumb" else None for mark in marks}
        is_pass_mark = thumbs == {0, 1} and name != "truncated"
        if _BY_PEOPLE.fullmatch(name) or (is_pass_mark and sample.name_of(column) in ("score", "reward")):
            rivals.append(other)
    return rivals


def _marks(sample: Sample, column: str) -> list[Mark | None]:
    """None for a cell that is no mark."""
    marks: list[Mark | None] = []
    for value in sample.values(column):
        try:
            marks += marks_in(value, column, {})
        except DataError:
            marks.append(None)
    return marks


def _holds_labels(sample: Sample, column: str) -> bool:
    """Marks, or a few words that `data.verdicts` can explain. A log's `feedback` may hold comments."""
    votes = [vote for value in sample.values(column) for vote in votes_in(value) if not is_blank(vote)]
    if any(_marks(sample, column)) or not votes:
        return bool(votes)
    is_words = all(isinstance(vote, str) and len(vote) < 40 for vote in votes) and len(set(votes)) <= 12
    return is_words and "feedback" not in sample.name_of(column)


def _is_a_raters(sample: Sample, mapping: Mapping, column: str) -> bool:
    is_explained = any(canonical(value) in mapping.verdicts for value in sample.values(column))
    return is_explained or _looks_rated(sample, column, 10)


def _looks_rated(sample: Sample, column: str, highest: int) -> bool:
    marks = _marks(sample, column)
    fitting = [mark for mark in marks if mark and -10 <= mark.value <= highest]
    return bool(marks) and len(fitting) >= 0.75 * len(marks)  # An odd cell is then reported with its line.


def check_direction(sample: Sample, mapping: Mapping) -> None:
    """Stop if a name or a caption suggests that less is better, until the user says which way it points."""
    if mapping.shape == "pair" or mapping.lower_is_better == []:
        return
    columns = [*mapping["score"], *mapping["scores"], *mapping["winner"], *mapping["attributes"]]
    places = [*sample.rows, *(each for own in sample.entries(mapping) for each in own)]
    texts = {}
    for name in columns:
        votes = votes_in([lookup(place, name) for place in places])
        texts[name] = {canonical(vote) for vote in votes if not is_blank(vote)}
    # `data.verdicts` holds for every column, so `yes: bad` would reverse the others too.
    turned = {text for text, said in mapping.verdicts.items() if (WORDS.get(text), said) in _TURNED}
    if mapping.is_reversed(columns):
        _check_reversal(mapping, texts, turned)
        return
    doubted = [name for name in columns if _may_point_down(mapping, name, texts[name])]
    turns_others = any(texts[name] & turned for name in columns if name not in doubted)
    clear = {*mapping.verdicts, "good", "bad", "pass", "fail"}
    if unsaid := [name for name in doubted if turns_others or not texts[name] <= clear]:
        label = "the response that it names" if mapping.shape == "choice" else "a yes or a high number"
        question = f"in {', '.join(map(repr, unsaid))}, {label} may be bad, or good."
        if turns_others:
            question += " data.verdicts would reverse the other columns too, so leave it out."
        raise ask(question, [{"data.lower_is_better": unsaid}, {"data.lower_is_better": []}])


def _may_point_down(mapping: Mapping, column: str, texts: set[str]) -> bool:
    if mapping.shape == "choice":
        return names.names_a_fault(column) and names.without_remark(column) not in names.WINNER
    return names.may_point_down(column) or any(map(names.LOW_IS_GOOD.match, texts))


def _check_reversal(mapping: Mapping, texts: dict[str, set[str]], turned: set[str]) -> None:
    """`texts` has the values of each column of labels."""
    for role in ("score", "scores", "winner"):
        if len({mapping.is_reversed([column]) for column in mapping[role]}) > 1:
            question = f"data.lower_is_better reverses only some of {mapping[role]}, which share a scale."
            raise ask(question, [{"data.lower_is_better": mapping[role]}])
    final = {text for text, said in mapping.verdicts.items() if said in ("good", "bad")}
    for column, own in texts.items():
        if clashes := own & (final if mapping.is_reversed([column]) else turned):
            raise Ambiguous(
                f"data.verdicts and data.lower_is_better both say which way {min(clashes)!r} points. "
                "Leave one out. If data.verdicts must explain a word, give 1 for a yes and 0 for a no."
            )


def check_codes(sample: Sample, mapping: Mapping, source: Source) -> None:
    """Among several responses, one that a -1 marks as unrated would lose to all the others."""
    marks = []
    for place in (*sample.rows, *chain(*sample.entries(mapping))) if mapping.shape == "scored" else ():
        for column in (*mapping["scores"], *mapping["score"]):
            with suppress(DataError):  # It is reported when its turn comes.
                marks += marks_in(lookup(place, column), column, mapping.verdicts)
    if marks and any(mark.value == -1 for mark, _ in off_the_scale(marks, source)):
        offers = [{"data.verdicts": source.verdicts | {"-1": meaning}} for meaning in ("skip", -1)]
        raise ask(f"in {marks[0].column!r}, -1 may stand for no rating, or be the lowest.", offers)


def unused_ratings(sample: Sample, mapping: Mapping) -> list[str]:
    """The columns without a role that look like judgments."""
    judged = (*mapping["winner"], *mapping["attributes"])
    verdicts = {"tie"} | {canonical(value) for column in judged for value in sample.values(column)}
    found = []
    for column in mapping.free(sample.columns):
        name = names.words(column).removesuffix(" response id")  # As in SafeRLHF's `safer_response_id`.
        cells = {canonical(value) for value in sample.values(column)}
        if len(cells) < 2 or column in sample.scored or not name.strip() or _NO_JUDGMENT.search(name):
            continue
        is_verdict = mapping.shape == "choice" and cells <= verdicts
        if is_verdict or (mapping.shape == "labelled" and _looks_rated(sample, column, 100)):
            found.append(column)
    return found
