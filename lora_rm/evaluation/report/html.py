"""One HTML file that opens offline: no script, no link, no font or image from elsewhere."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import ArrayLike

from lora_rm.artifacts.readout import Readout
from lora_rm.artifacts.run_folder import REPORT, run_name
from lora_rm.display import counted, printable
from lora_rm.evaluation.assessment import Assessment, Difference
from lora_rm.evaluation.figures import ModelFigures
from lora_rm.evaluation.report import charts, tables
from lora_rm.evaluation.report.shading import excerpt, shaded_responses, worst_mistakes
from lora_rm.figures import Finding, first_line, in_units, number, percent
from lora_rm.files import atomic_file
from lora_rm.records import Record

_MOST_CHARTED_SETS = 8


@dataclass(frozen=True)
class Judged:
    """What a report says of one model."""

    model: Assessment
    figures: ModelFigures
    verdict: list[Finding]


def write_report(path: Path, judged: Sequence[Judged], differences: Sequence[Difference] = ()) -> None:
    data, figures = judged[0].model.data, {each.model.name: each.figures for each in judged}
    is_label = data.given().examples().is_label
    counts = {"labelled response": is_label.sum(), "comparison": (~is_label).sum()}
    _write_page(
        path,
        title=", ".join(figures),
        contents=" and ".join(counted(count, noun) for noun, count in counts.items() if count),
        prompts=counted(len(np.unique(data.prompt)), "prompt"),
        sources=data.source_names,
        comparison=tables.side_by_side(figures, differences) if differences else [],
        models=list(map(_part, judged)),
    )


def write_training_report(
    run_folder: Path,
    records: Iterable[Record],
    side_values: ArrayLike,
    readout: Readout,
    figures: ModelFigures | None,
    verdict: list[Finding],
) -> None:
    """Write the run's report.html, given the (2, judgments, columns) values of the held-out `sides`."""
    path, name = run_folder / REPORT, run_name(run_folder)
    if figures is None:
        curves = charts.training_curves(run_folder, readout)
        _write_page(path, title=name, models=[], findings=verdict, curves=curves)
        return
    model = Assessment.of_run(run_folder, records, side_values, readout)
    write_report(path, [Judged(model, figures, verdict)])


def _part(judged: Judged) -> dict[str, Any]:
    model, figures, worst = judged.model, judged.figures, worst_mistakes(judged.model)
    panels = []  # Each is a table, with its chart.
    for position, each in enumerate(model.sets()):
        own = figures.set_of(each.subject)
        chart = charts.set_chart(each, own) if position < _MOST_CHARTED_SETS else None
        panels.append((tables.set_table(own, figures), chart))
    return {
        "name": model.name,
        "verdict": judged.verdict,
        "overview": tables.overview(figures),
        "benchmark": figures.benchmark and tables.benchmark_table(figures.benchmark),
        "best_of_n": list(map(charts.best_of_n, figures.curves)),
        "picks": figures.curves and tables.curve_table(figures.curves[0]),
        "probes": figures.probes and tables.probe_table(figures),
        "curves": charts.training_curves(model.run_folder, model.readout),
        "panels": panels,
        "slices": tables.slice_tables(figures),
        "mistakes": [
            (mistake, shaded_responses(mistake, explanations))
            for mistake, explanations in zip(worst, model.explanations or [[]] * len(worst), strict=True)
        ],
        "is_shaded": bool(model.explanations),
    }


def _write_page(path: Path, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lora_rm.evaluation.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(excerpt=excerpt, percent=percent, number=number, units=in_units)
    environment.filters["around_commands"] = re.compile("`(lora-rm [a-z -]+)`").split
    environment.filters["first_line"] = lambda verdict: first_line(list(map(asdict, verdict)))
    page = environment.get_template("report.html.jinja").render(**content)
    with atomic_file(path) as file:
        file.write(printable(re.sub(r"\r\n?", "\n", page)))
