"""Propose a file's mapping from its first rows. Where they can be read in two ways, stop and offer both."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from lora_rm.config.data import Source
from lora_rm.data.detection import labels, steps, texts
from lora_rm.data.detection.sample import Sample
from lora_rm.data.formats.mapping import FORMATS, INNER_ROLES, LABEL_ROLES, Columns, Mapping, ask, how_to_take
from lora_rm.data.formats.stored import is_ranking
from lora_rm.data.formats.values import Ambiguous, NoLabels, Skip, canonical, leaves
from lora_rm.data.presets import PRESETS
from lora_rm.data.presets.preset import without
from lora_rm.errors import ConfigError, DataError, suggest

_FINDERS = {
    "pair": (texts.find_pair, labels.judge_pair),
    "several": (texts.find_several, labels.judge_several),
    "single": (texts.find_single, labels.judge_single),
}
_KIND_OF_SHAPE = {"pair": "pair", "choice": "several", "scored": "several", "labelled": "single"}
_KINDS_OF_ROLE = {
    **dict.fromkeys(("chosen", "rejected"), ("pair",)),
    **dict.fromkeys(("responses", "winner", "votes", "ranks", "order"), ("several",)),
    **dict.fromkeys(("scores", "margin", "probability"), ("pair", "several")),
    **dict.fromkeys(INNER_ROLES, ("several", "single")),
}
_UNUSED_IN_SCORING = (*LABEL_ROLES, "weight", "margin", "probability", "group")
_LISTS = ("responses", "winner", "votes", "scores", "ranks", "score", "attributes", "group", "input")
_HOW_TO_NAME = (
    "A reward model needs two responses and which is better, or a thumb or rating on one. Name the columns "
    "with data.columns.chosen=COLUMN data.columns.rejected=COLUMN, or "
    'data.columns.responses="[COLUMN, COLUMN]" data.columns.winner=COLUMN, or '
    "data.columns.response=COLUMN data.columns.score=COLUMN; and the prompt with data.columns.prompt."
)


def format_name(source: Source) -> str | None:
    """The shape or the preset that the user asked for."""
    name, known = source.format, [*FORMATS, *PRESETS]
    if not isinstance(name, str) or name == "auto":
        return None
    if name.startswith("<function"):
        raise ConfigError(f"data.format was {name} in Python, which is not stored. Pass it again.")
    if name not in known:
        raise ConfigError(
            f"data.format={name} is not a shape.{suggest(name, known)} The shapes: {', '.join(known)}. "
            "The kind of file needs no setting."
        )
    return name


def detect(sample: Sample, source: Source) -> tuple[Mapping, Sample]:
    """The mapping, and the rows that it is about: a preset's, if one fits."""
    asked, columns = format_name(source), _as_columns(source.columns)
    may_be_holdout = asked == "holdout" or (not asked and columns.keys() <= {"attributes"})
    if may_be_holdout and not sample.scoring and is_ranking(sample.rows):
        return Mapping("scored", {"prompt": ["prompt"], "responses": ["responses"]}, format="holdout"), sample
    preset, sample = _converted(sample, asked, columns)
    verdicts: dict[str, Any] = dict(source.verdicts)
    if preset:
        columns = _preset_columns(sample, preset, columns) | columns
        verdicts = verdicts or dict(PRESETS[preset].verdicts)
    if sample.scoring:
        columns = {role: paths for role, paths in columns.items() if role not in _UNUSED_IN_SCORING}
    verdicts = {canonical(value): meaning for value, meaning in verdicts.items()}
    for flag, word in (("true", "yes"), ("false", "no")):  # YAML reads a bare yes as true.
        if flag in verdicts:
            verdicts.setdefault(word, verdicts[flag])
    shape = None if asked in (preset, "holdout") else asked
    given = Mapping("labelled", columns, verdicts, source.lower_is_better, shape, preset, frozenset(columns))
    is_guessed = not (asked or preset or source.columns.keys() - {"attributes"})
    if is_guessed:
        steps.refuse_labelled_completions(sample)
    try:
        mapping = _complete(sample, given)
    except NoLabels as error:
        raise _explained(sample, given, error) from None
    if is_guessed and mapping.shape == "labelled" and not sample.scoring:
        steps.refuse_numbered_rows(sample, mapping)
    labels.check_codes(sample, mapping, source)
    return mapping, sample


def _as_columns(columns: Any) -> Columns:
    return {role: [own] if isinstance(own, str) else list(own or ()) for role, own in columns.items()}


def _preset_columns(sample: Sample, preset: str, named: Columns) -> Columns:
    """Without the preset's label if the user has named another."""
    rows = [without(row, *sample.scored) for row in sample.rows]
    own = _as_columns(PRESETS[preset].columns_for(rows))
    has_attributes = any(map(sample.has, named.get("attributes", ())))
    if has_attributes or any(named.get(role) for role in LABEL_ROLES if role != "attributes"):
        return {role: paths for role, paths in own.items() if role not in LABEL_ROLES}
    return own


def _converted(sample: Sample, asked: str | None, named: Columns) -> tuple[str | None, Sample]:
    """The preset that fits, and the rows that it makes."""
    fitting = [
        name
        for name, preset in PRESETS.items()
        if name == asked or (not asked and preset.recognises(sample.rows))
    ]
    if len(fitting) > 1:
        raise ask("the rows fit several formats.", [{"data.format": name} for name in fitting])
    convert = PRESETS[fitting[0]].convert if fitting else None
    if convert is None:
        return next(iter(fitting), None), sample
    rows, memory, problem = [], {"scoring": sample.scoring}, None
    for row in sample.rows:
        try:
            rows += convert(row, memory)
        except (DataError, Skip) as error:  # It is reported when its turn comes.
            problem = problem or error
    if not rows:
        raise NoLabels(f"as {fitting[0]}, no row can be used: {problem}")
    converted = replace(sample, rows=rows)
    paths = [path for own in named.values() for path in own]
    if not asked and any(sample.has(path) and not converted.has(path) for path in paths):
        return None, sample  # The user has mapped the file's own columns.
    return fitting[0], converted


def _complete(sample: Sample, given: Mapping) -> Mapping:
    """Fill in the roles that are not given."""
    kinds = [_KIND_OF_SHAPE[FORMATS[given.format]]] if given.format and not sample.scoring else list(_FINDERS)
    for role, paths in given.columns.items():
        if len(paths) > 1 and role not in _LISTS:
            raise Ambiguous(f"data.columns.{role} takes one column, and has {paths}.")
        is_inner = role in INNER_ROLES and (given["responses"] or not any(map(sample.has, paths)))
        if paths and role in _KINDS_OF_ROLE:
            users = ("single",) if role in INNER_ROLES and not is_inner else _KINDS_OF_ROLE[role]
            kinds = [kind for kind in kinds if kind in users]
    problem = None
    for kind in kinds:
        find, judge = _FINDERS[kind]
        if (mapping := find(sample, given)) is None:
            continue
        try:
            _check_named(sample, mapping)
            mapping = mapping if sample.scoring else judge(sample, mapping)
        except NoLabels as error:  # A list may hold a question's options, beside one labelled response.
            problem = problem or error
            continue
        mapping = texts.with_rated_reply(sample, texts.with_prompt(sample, mapping))
        labels.check_direction(sample, mapping)
        return _with_optional(sample, mapping)
    _check_named(sample, given)
    if sample.scoring:
        raise NoLabels(
            "there is nothing to score. A row needs a response, messages, responses, or chosen and rejected."
        )
    raise problem or NoLabels("no comparisons were found, and no labels.")


def _check_named(sample: Sample, mapping: Mapping) -> None:
    for role in sorted(mapping.named - {"attributes", *(INNER_ROLES if mapping["responses"] else ())}):
        missing = [path for path in mapping[role] if not sample.has(path)]
        # Of several raters or responses, some may first come in later rows.
        if missing and not (mapping.preset and missing != mapping[role]):
            error = NoLabels if role in (*LABEL_ROLES, "response") else Ambiguous
            near = suggest(missing[0], sample.columns)
            raise error(f"data.columns.{role} is {missing[0]!r}, and there is no such column.{near}")


def _with_optional(sample: Sample, mapping: Mapping) -> Mapping:
    if "probability" in sample.scored and "probability" not in mapping.columns and mapping.shape == "pair":
        mapping = mapping.with_columns({"probability": []})
    mapping = mapping.with_optional(sample.columns)
    turns = [value for column in mapping["turn"] for value in sample.values(column)]
    return replace(mapping, first_turn=0 if "0" in map(canonical, turns) else 1)


def _explained(sample: Sample, given: Mapping, error: NoLabels) -> Ambiguous:
    """Add what the user can do about rows in which nothing was found."""
    deep = replace(sample, rows=[dict(leaves(row)) for row in sample.rows], is_deep=True)
    with suppress(DataError):
        if any("." in column for column in deep.columns):
            return ask("what is needed seems to be in nested fields.", [_complete(deep, given).settings()])
    with suppress(DataError):
        if sample.scored and not sample.scoring:
            question = "the only labels found are a model's, which `lora-rm score` wrote. Name your own with"
            found = _complete(replace(sample, takes_scored=True), given)
            return NoLabels(
                str(ask(f"{question} data.columns, or train on the model's.", [found.settings()]))
            )
    missing = [name for name in given["attributes"] if not sample.has(name)]
    if sample.has("chosen") != sample.has("rejected"):
        missing.append("rejected" if sample.has("chosen") else "chosen")
    near = "".join(suggest(name, sample.columns) for name in missing)
    text = f"{error} The columns: {deep.columns!r:.300}.{near}"
    if given.format:
        text = f"the rows do not fit data.format={given.format}: {text}"
    if sample.scoring:
        return Ambiguous(f"{text} Name yours with data.columns.prompt=COLUMN data.columns.response=COLUMN.")
    with suppress(DataError):
        single = texts.find_single(sample, given)
        if single and (rated := labels.unused_ratings(sample, single.with_optional(sample.columns))):
            return NoLabels(f"{text} These look like ratings: {how_to_take(rated)}.")
    return NoLabels(text if "data.columns" in text else f"{text} {_HOW_TO_NAME}")
