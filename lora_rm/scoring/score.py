"""`lora_rm.score`: rewards for a table, in the kind of table that was given."""

from collections.abc import Mapping, Sequence
from typing import Any

from lora_rm.artifacts.locate import locate
from lora_rm.config.data import as_sources
from lora_rm.config.loading import load_config
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError, DataError
from lora_rm.files import Name, as_names
from lora_rm.model.reward_model import RewardModel
from lora_rm.scoring.options import Options
from lora_rm.scoring.output import Scoring
from lora_rm.scoring.rows import rows_of_sources
from lora_rm.scoring.scorer import Scorer, load


@showing_work()
def score(
    model: Name | Sequence[Name] | Scorer | RewardModel,
    data: Any,
    *,
    explain: bool = False,
    best: bool = False,
    min_reward: float | None = None,
    min_probability: float | None = None,
    top: float | None = None,
    normalize: bool = False,
    worst_case: bool = False,
    prefix: str = "",
    overwrite_fields: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """Return the rows of `data` with the fields that `lora-rm score` adds. The keywords are its flags.

    Args:
        model: Anything that `load` takes, a `Scorer`, or a `RewardModel`.
        data: A pandas frame, which gives a frame with the same index; a `Dataset`, which gives a `Dataset`;
            or a list of dicts or a path, which give a list of dicts. It is left unchanged.
        settings: Dotted keys, as on the command line, such as {"data.columns.response": "Reply"}.

    Example:
        >>> score("runs/demo", frame).sort_values("reward")
    """
    filters = min_reward, top, min_probability
    options = Options(normalize, worst_case, best, None, 0.0, prefix, overwrite_fields, explain, *filters)
    is_frame, is_dataset = hasattr(data, "iterrows"), hasattr(data, "flatten_indices")
    if is_frame and not data.columns.is_unique:
        name = data.columns[data.columns.duplicated()][0]
        raise DataError(f"The frame has several columns named {name!r}. Rename or drop all but one.")
    if isinstance(data, Mapping) and not {"path", "rows"} & set(data) and not hasattr(data, "column_names"):
        raise DataError(
            "data is one mapping. Give a list of rows, such as [{'prompt': ..., 'response': ...}]."
        )
    config, sources = load_config(None, settings), as_sources(data)
    scorer = Scorer.of(model) if isinstance(model, RewardModel) else model
    if isinstance(scorer, Scorer):
        for key in config.given():
            if key.startswith("model.") or key == "data.max_length":
                raise ConfigError(f"{key} cannot change a model that is loaded. Give it to lora_rm.load.")
        rows = rows_of_sources(sources, config.data, scorer.run_folder)
    else:
        run_folder = next((locate(name).run_folder for name in as_names(scorer)), None)
        rows = rows_of_sources(sources, config.data, run_folder)
        scorer = load(scorer, settings=settings)
    given: Any = sources[0].rows if len(sources) == 1 else None
    total = len(given) if isinstance(given, list) or is_dataset else None
    scoring = Scoring(scorer, options)
    results = scoring.results(rows, total=total)
    if not (is_frame or is_dataset):
        return [row.fields | added for row, added in results]

    kept = {row.number - 1: added for row, added in results}
    # If the filter keeps nothing, the result still has its columns.
    names = dict.fromkeys(name for added in (scoring.first_added, *kept.values()) for name in added)
    columns = {name: [added.get(name) for added in kept.values()] for name in names}
    if is_frame:
        return data.take(list(kept)).assign(**columns)
    table = data if len(kept) == len(data) else data.select(list(kept))
    table = table.remove_columns([name for name in columns if name in table.column_names])
    for name, values in columns.items():
        table = table.add_column(name, values)
    return table
