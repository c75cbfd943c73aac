"""Store how a run's sources were read, and read a new file in the same way."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lora_rm.config.data import DataSettings, Source
from lora_rm.config.loading import run_config
from lora_rm.config.schema import Config
from lora_rm.data import judged, names
from lora_rm.data.detection.proposal import detect
from lora_rm.data.detection.sample import Sample
from lora_rm.data.formats.mapping import LABEL_ROLES, TEXT_ROLES, Mapping, as_arguments, ask
from lora_rm.data.reading import SAMPLE_ROWS
from lora_rm.data.report import ReadReport
from lora_rm.data.sources.locate import is_dataset
from lora_rm.data.sources.stream import scan_rows
from lora_rm.errors import InputError
from lora_rm.files import read_json, write_json
from lora_rm.migrations.columns import migrate_columns

logger = logging.getLogger(__name__)

MAPPINGS = "mappings.json"
_RESPONSE_ROLES = ("chosen", "rejected", "response", "responses")


def save_mappings(run: Path, settings: DataSettings, reports: Iterable[ReadReport]) -> None:
    """`reports` are those of the training sources and then of the others."""
    found = []
    for source, report in zip(map(settings.resolve, [*settings.train, *settings.eval]), reports, strict=True):
        scale = {"data.scale": source.scale} if source.scale else {}
        for mapping, header in (
            () if callable(source.format) else zip(report.mappings, report.headers, strict=True)
        ):
            found.append({"header": header, "settings": mapping | scale})
    write_json(run / MAPPINGS, {"mappings": found})


def is_stream(source: Source) -> bool:
    """Whether it can be read only once, as a pipe."""
    path = Path(source.path[:255])
    return source.path == "-" or path.is_fifo() or path.is_char_device()


def may_guess(source: Source) -> bool:
    """Whether no format or columns are set, and the source can be read twice."""
    return not (source.format or source.columns or is_stream(source))


def with_criteria(settings: DataSettings) -> DataSettings:
    """A judge's criteria are attributes, unless the settings say otherwise."""
    sources = list(map(settings.resolve, settings.train))
    if settings.labels != "all" or any("attributes" in source.columns for source in sources):
        return settings
    found: list[str] = []
    for source in sources:
        if is_stream(source) or (source.rows is None and is_dataset(source)):
            continue
        for row in islice(scan_rows(source), 1):
            if judged.is_judged(row.fields):
                found += judged.with_stored_settings(source, row.fields).named_columns("attributes")
                found += judged.criteria_in(row.fields)
    columns = settings.columns | {"attributes": list(dict.fromkeys(found))}
    return settings.changed(columns=columns) if found else settings


def run_sources(run: Path) -> Iterator[Source]:
    try:
        trained = run_config(run / "config.yaml").data
    except (InputError, OSError) as error:
        logger.warning("The column mapping of %s is not used: %s", run, error)
        return
    yield from map(trained.resolve, [*trained.train, *trained.eval])


def with_run_columns(source: Source, runs: Sequence[Path]) -> Source:
    """`source` is resolved against the data settings already, so that a mapping given there wins."""
    sample = _sample_of(source) if runs and not is_stream(source) else None
    if sample is None:
        return source
    if may_guess(source):
        source = with_mapping_of(runs, source, sample)
    for run in runs:
        for known in run_sources(run):
            # So that rows of a document that a run was trained on do not pass for new ones.
            if known.hold_out_by and not source.hold_out_by and sample.has(known.hold_out_by):
                source = source.changed(hold_out_by=known.hold_out_by)
            if known.lower_is_better and source.lower_is_better is None:
                source = _with_direction(run, known, source, sample)
    return source


def _with_direction(run: Path, known: Source, source: Source, sample: Sample) -> Source:
    """A column that the run reversed stays so beside the same responses. Beside others, the user must say."""
    mapping = _mapping(sample, source.changed(lower_is_better=[]))
    if mapping is None or mapping.shape == "pair":
        return source
    labels = [column for role in LABEL_ROLES for column in mapping[role]]
    labels += filter(sample.has, known.named_columns("attributes"))
    down = [name for name in known.lower_is_better or () if any(names.is_called(c, name) for c in labels)]
    if down and not _shares(run, mapping, _RESPONSE_ROLES):
        question = f"{source.name}: {run} read {down[0]!r} reversed, in a file with other columns."
        raise ask(question, [{"data.lower_is_better": down}, {"data.lower_is_better": []}])
    return source.changed(lower_is_better=down) if down else source


def with_mapping_of(runs: Sequence[Path], source: Source, sample: Sample) -> Source:
    """Take the first of the runs' mappings that reads these rows."""
    given = {key: getattr(source, key) for key in ("verdicts", "scale") if getattr(source, key)}
    if source.lower_is_better is not None:
        given["lower_is_better"] = source.lower_is_better
    for run in runs:
        for known in (*_whole(run, sample), *_named(run, sample)):
            mapped = source.changed(known | given)
            if (found := _mapping(sample, mapped)) is None:
                continue
            if (own := _mapping(sample, source)) is None or own.settings() != found.settings():
                logger.info(
                    "%s: using the column mapping of %s: %s", source.name, run, as_arguments(found.settings())
                )
            return mapped
    return source


def _stored(run: Path) -> Iterator[dict[str, Any]]:
    """The `header` and the `settings` of each file. A run that stored none may still have its files."""
    if (run / MAPPINGS).is_file():
        yield from read_json(run / MAPPINGS)["mappings"]
        return
    for known in run_sources(run):
        sample = _file_of(known)
        known = _migrated(run, known, sample)
        mapping = _mapping(sample, known) if sample else None
        named = {f"data.columns.{role}": own for role, own in known.columns.items()}
        yield {"header": [], "settings": mapping.settings() if mapping else named}


def with_migrated_sources(run: Path, config: Config) -> Config:
    """For a resume, which reads every source anyway."""

    def migrated(source: Source) -> Source:
        known = config.data.resolve(source)
        columns = _migrated(run, known, None if is_stream(known) else _sample_of(known)).columns
        return source if columns == known.columns else source.changed(columns=columns)

    if (run / MAPPINGS).is_file():
        return config
    return config.changed({key: list(map(migrated, config.get(key))) for key in ("data.train", "data.eval")})


def _migrated(run: Path, known: Source, sample: Sample | None) -> Source:
    if (run / MAPPINGS).is_file() or callable(known.format) or sample is None:
        return known
    return known.changed(columns=migrate_columns(known.columns, sample.called, sample.called(names.PASSAGES)))


def _file_of(known: Source) -> Sample | None:
    return _sample_of(known) if Path(known.path[:255]).is_file() else None


def _shares(run: Path, mapping: Mapping, roles: Sequence[str]) -> bool:
    """Whether the run read a file in which the same columns played these roles."""

    def spelled(settings: dict[str, Any]) -> list[str]:
        return [names.plain(str(settings.get(f"data.columns.{role}"))) for role in roles]

    return any(spelled(entry["settings"]) == spelled(mapping.settings()) for entry in _stored(run))


def _whole(run: Path, sample: Sample) -> Iterator[dict[str, Any]]:
    """What was detected holds only for a file with no further columns, since one may be a rival."""
    for entry in _stored(run):
        if {*sample.columns} - sample.scored <= {*entry["header"]}:
            settings = {key.removeprefix("data."): value for key, value in entry["settings"].items()}
            columns = {key.partition(".")[2]: settings.pop(key) for key in list(settings) if "." in key}
            yield settings | {"columns": columns if settings.get("format") else _present(columns, sample)}


def _named(run: Path, sample: Sample) -> Iterator[dict[str, Any]]:
    """The user's names hold for any file that has them, and their meanings for the same responses' labels."""
    for known in run_sources(run):
        known = _migrated(run, known, _file_of(known) or sample)
        columns = _present(known.columns, sample)
        meanings = {key: getattr(known, key) for key in ("verdicts", "scale", "lower_is_better")}
        mapping = _mapping(sample, known.changed(columns=columns))
        if mapping is None:
            continue
        is_named = any(mapping[role] for role in columns)
        has_meanings = known.verdicts or known.scale or known.lower_is_better is not None
        if has_meanings and _shares(run, mapping, (*_RESPONSE_ROLES, "winner", "score", "scores")):
            yield {"columns": columns} | meanings
        elif is_named:
            yield {"columns": columns}


def _present(columns: dict[str, Any], sample: Sample) -> dict[str, Any]:
    """Without the optional roles that the rows lack. A file to score may name its texts differently too."""
    needed = [] if sample.scoring else [*TEXT_ROLES, *LABEL_ROLES]
    if columns.get("responses"):  # Beside them, it is a path inside each.
        needed.append("response")

    def has_all(own: str | list[str] | None) -> bool:
        return all(map(sample.has, [own] if isinstance(own, str) else own or ()))

    return {role: own for role, own in columns.items() if role in needed or has_all(own)}


def _mapping(sample: Sample, source: Source) -> Mapping | None:
    with suppress(InputError):
        return detect(sample, source)[0]
    return None


def _sample_of(source: Source) -> Sample | None:
    with suppress(InputError):  # It is reported when the source is read.
        if rows := [row for row in islice(scan_rows(source), SAMPLE_ROWS) if not row.problem]:
            return Sample([row.fields for row in rows], rows[0].tabular)
    return None
