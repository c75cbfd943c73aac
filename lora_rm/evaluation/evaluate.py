"""Is a reward model better than the cheap baselines, where does it fail, and can it be optimised against?"""

import gc
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from lora_rm.artifacts.corrections import read_corrections
from lora_rm.artifacts.locate import locate
from lora_rm.artifacts.manifest import MANIFEST, read_manifest, write_manifest
from lora_rm.artifacts.protection import files_read
from lora_rm.artifacts.readout import short_names
from lora_rm.artifacts.run_folder import read_trained_prompts
from lora_rm.config.data import as_sources
from lora_rm.config.loading import load_config
from lora_rm.data.examples import Floats, Indices, TextExamples
from lora_rm.display import showing_work
from lora_rm.errors import ConfigError, DataError, ModelError
from lora_rm.evaluation.assessment import Assessment, difference
from lora_rm.evaluation.best_of_n import read_gold
from lora_rm.evaluation.examination import examine
from lora_rm.evaluation.figures import measure_model
from lora_rm.evaluation.inputs import check_columns, read_data
from lora_rm.evaluation.mistake_files import check_texts_fit, mistake_columns, write_mistakes
from lora_rm.evaluation.mistakes import find_mistakes
from lora_rm.evaluation.outputs import aligned_values, find_stand_ins, score_once, stored_readout
from lora_rm.evaluation.report.html import Judged, write_report
from lora_rm.evaluation.report.shading import explain_worst_mistakes
from lora_rm.evaluation.report.summary import Evaluation, summarise
from lora_rm.evaluation.request import check_outputs, read_attacks
from lora_rm.evaluation.verdict import CROSS_VALIDATED, KEEPS_EARLIER_PASS, judge, trained_by
from lora_rm.figures import decide
from lora_rm.files import Name, without_nan
from lora_rm.metrics import fit_temperature
from lora_rm.model.reward_model import RewardModel
from lora_rm.records import Conversation
from lora_rm.scoring.scorer import Scorer, load

logger = logging.getLogger(__name__)

Model = str | Scorer


@showing_work()
def evaluate(
    model: Name | Scorer | RewardModel | Sequence[Name | Scorer | RewardModel],
    data: Any = None,
    *,
    by: str | Sequence[str] = (),
    benchmark: str | None = None,
    gold: str | None = None,
    probes: int = 50,
    attacks: str | Path | None = None,
    report: str | Path | None = None,
    mistakes: str | Path | None = None,
    overwrite: bool = False,
    save_temperature: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return what `lora-rm evaluate --json` prints; for a list of models, `{"models", "differences"}`.

    `data` is anything that `train` takes, and by default the run's hold-out. `by` names columns to slice
    by, and `gold` one with a stricter label for the best-of-N curve.
    `probes` is how many prompts to probe for reward hacking; 0 is none. `attacks` is a file of
    texts, one a line, that must not beat a good response.
    `report` and `mistakes` are files to write, which `overwrite` lets exist. Models are loaded one at a time.
    """
    given = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    models = list(map(_as_model, given))
    by = [by] if isinstance(by, str) else by
    folders = [each.run_folder if isinstance(each, Scorer) else locate(each).run_folder for each in models]
    runs = [folder for folder in folders if folder]
    if not models:
        raise ConfigError("No model is named. Try: lora-rm evaluate runs/demo")
    if probes < 0:
        raise ConfigError(f"probes is {probes}. Give a number of prompts, or 0 to run no probes.")
    texts = read_attacks(attacks)
    if texts and not probes:
        raise ConfigError("The attacks are tried on the prompts that are probed, so probes cannot be 0.")
    config = load_config(None, settings)
    sources = config.data.eval if data is None else as_sources(data)
    if data is not None and not sources:
        raise DataError("The data is empty. Give some labelled rows, or None for the run's hold-out.")
    named = [each for each in models if isinstance(each, str)]
    check_outputs(report, mistakes, files_read(config, sources, [*named, *runs]), overwrite)

    readouts = list(map(stored_readout, models))
    attributes = list(dict.fromkeys(name for each in readouts for name in each.attributes))
    inputs = read_data(sources, config.data, benchmark, runs, attributes)
    examples, names = inputs.examples, _names(models)
    if not len(examples):
        raise DataError(
            "The data holds no comparison or label that can be used. `lora-rm inspect` shows why."
        )
    check_columns(examples, by)
    golden = (gold, read_gold(examples, gold)) if gold else None
    if mistakes:
        check_texts_fit(Path(mistakes), examples)
    stand_ins = [
        find_stand_ins(name, readout, examples, inputs.score_columns, folder)
        for name, readout, folder in zip(names, readouts, folders, strict=True)
    ]
    trained = list(map(read_trained_prompts, folders))
    stores = []
    if save_temperature:
        if config.model.mix:
            raise ConfigError("A temperature fitted with model.mix would not suit the stored mix. Drop one.")
        stores = [_temperature_folder(*each, examples.pairs()) for each in zip(models, trained, strict=True)]

    judged, short = [], short_names(examples.source_names)
    for number, (each, name, keys) in enumerate(zip(models, names, trained, strict=True)):
        corrections = (
            None if sources or benchmark else read_corrections(folders[number], examples.conversations)
        )
        is_cross_validated = bool(corrections and corrections[1])
        keys = None if is_cross_validated else keys
        _warn_of_trained_prompts(name, examples, keys)
        scorer = each if isinstance(each, Scorer) else load(each, settings=settings)
        cut: list[bool] = []
        own = score_once(scorer, examples.conversations, cut)
        if corrections:
            own = own + scorer.readout.values(corrections[0])
        values, readout = aligned_values(own, scorer.readout, examples.attributes, stand_ins[number])
        assessment = Assessment(name, examples, values, readout, keys, folders[number])
        temperature = scorer.temperature
        if stores:
            temperature = _save_temperature(stores[number], assessment)
        figures = replace(
            measure_model(
                examples,
                values,
                readout,
                trained=keys,
                temperature=temperature,
                by=by,
                is_cross_validated=is_cross_validated,
            ),
            truncated=sum(cut),
            benchmark=inputs.benchmark.score(examples, assessment.rewards) if inputs.benchmark else None,
        )
        score = partial(_rewards, scorer)
        figures = examine(figures, assessment, score, scorer.encoder.markers.between, texts, probes, golden)
        if report:
            assessment.explanations.extend(explain_worst_mistakes(assessment, scorer))
        hardened = all(each.info.get("settings", {}).get("train.hardening") for each in scorer.manifests)
        is_as_in_run = not (sources or benchmark or config.model.mix)
        verdict = judge(
            figures,
            source_name=lambda source: short.get(source, source),
            hardened=hardened,
            keeps_earlier_pass=is_as_in_run and KEEPS_EARLIER_PASS in scorer.manifest.info,
        )
        verdict += trained_by(scorer.manifest.info.get("data", {}).get("judges", {}))
        if is_cross_validated:
            verdict.append(CROSS_VALIDATED)
        judged.append(Judged(assessment, figures, verdict))
        del scorer, score
        gc.collect()  # A model holds reference cycles, and the next one needs its memory.

    differences = [difference(each.model, judged[0].model) for each in judged[1:]]
    if mistakes:
        found = chain.from_iterable(find_mistakes(each.model) for each in judged)
        write_mistakes(Path(mistakes).expanduser(), found, mistake_columns(examples), inputs.sources)
    if report:
        write_report(Path(report).expanduser(), judged, differences)
    read = {key: each.to_json() for key, each in inputs.reports.items()}
    stored = [_as_json(each) | {"data": read} for each in judged]
    everything = {"models": stored, "differences": [each.to_json() for each in differences]}
    result = Evaluation(without_nan(everything if given is model else stored[0]))
    result.summary = list(summarise(judged, differences, by))
    return result


def _as_json(judged: Judged) -> dict[str, Any]:
    return {
        "model": judged.model.name,
        "decision": decide([each.level for each in judged.verdict]),
        "verdict": list(map(asdict, judged.verdict)),
        **judged.figures.to_json(),
    }


def _as_model(model: Name | Scorer | RewardModel) -> Model:
    if isinstance(model, RewardModel):
        return Scorer.of(model)
    return model if isinstance(model, Scorer) else os.fspath(model)


def _names(models: Sequence[Model]) -> list[str]:
    names = [str(each.run_folder or "model") if isinstance(each, Scorer) else each for each in models]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _warn_of_trained_prompts(name: str, data: TextExamples, keys: Indices | None) -> None:
    given = data.given().examples()
    if keys is not None and (count := given.seen_in(keys).sum()):
        noun = "examples" if given.is_label.any() else "comparisons"
        logger.warning("%s was trained on the prompts of %d of these %s.", name, count, noun)


def _rewards(scorer: Scorer, conversations: Sequence[Conversation]) -> Floats:
    return score_once(scorer, conversations)[:, 0]


def _temperature_folder(model: Model, trained: Indices | None, pairs: TextExamples) -> Path:
    if isinstance(model, Scorer) or not Path(model).expanduser().is_dir():
        raise ConfigError(f"A temperature can be saved only to a local folder, which {model} is not.")
    if not len(pairs):
        raise DataError(
            "A temperature is for comparing two responses to one prompt, and this data has no such "
            "comparison. Leave out --save-temperature: training calibrates `probability` on its hold-out."
        )
    if trained is not None and (seen := pairs.seen_in(trained).sum()):
        raise DataError(
            f"{model} was trained on the prompts of {seen} of these comparisons, so a temperature "
            "fitted to them would make it overconfident. Use data with other prompts."
        )
    folder = locate(model).folder
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"{folder} has no {MANIFEST} to hold a temperature. Run `lora-rm import` on it.")
    return folder


def _save_temperature(folder: Path, model: Assessment) -> float:
    pairs = model.data.pairs()
    temperature = fit_temperature(pairs.gaps(model.rewards), pairs.value)
    write_manifest(folder, read_manifest(folder).model_copy(update={"temperature": temperature}))
    logger.info("Saved the temperature %.3g, which `compare` uses, in %s.", temperature, folder)
    return temperature
