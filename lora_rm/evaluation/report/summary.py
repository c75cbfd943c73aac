"""An evaluation in a few lines, for the console and for a notebook. The report has the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import rich.box
import yaml
from rich.console import Console, ConsoleOptions, RenderableType
from rich.jupyter import JupyterMixin
from rich.table import Table
from rich.text import Text

from lora_rm.display import printable
from lora_rm.evaluation.assessment import Difference
from lora_rm.evaluation.figures import ModelFigures
from lora_rm.evaluation.report import tables
from lora_rm.evaluation.report.html import Judged
from lora_rm.evaluation.report.tables import FigureTable
from lora_rm.figures import first_line

_STYLES = {"good": "bold green", "note": "bold", "warning": "bold yellow", "bad": "bold red"}


class Evaluation(dict[str, Any], JupyterMixin):
    """What `lora-rm evaluate --json` prints. A notebook shows its summary instead."""

    summary: Sequence[RenderableType] = ()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield from self.summary

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """IPython would print a dict in full."""
        printer.text(self._repr_mimebundle_((), ())["text/plain"])


yaml.SafeDumper.add_representer(Evaluation, yaml.SafeDumper.represent_dict)


def summarise(
    judged: Sequence[Judged], differences: Sequence[Difference], by: Sequence[str]
) -> Iterator[RenderableType]:
    """The verdict, the main figures, and the slices by source and by the columns in `by`."""
    worse = {
        each.model: f" It is clearly worse than {each.baseline}." for each in differences if each.is_worse
    }
    for each in judged:
        name = f"{each.model.name}: " if differences else ""
        line = name + first_line(list(map(asdict, each.verdict))) + worse.get(each.model.name, "")
        yield Text(printable(line), style=_STYLES[each.verdict[0].level])
    if differences:
        for table in tables.side_by_side({each.model.name: each.figures for each in judged}, differences):
            yield from _table(table)
    for each in judged:
        if each.verdict[1:]:
            yield Text(printable(f"\nOther findings on {each.model.name}"), style="bold")
        findings = Table.grid(padding=(0, 2))
        for finding in each.verdict[1:]:
            findings.add_row(Text(finding.level, style=_STYLES[finding.level]), Text(printable(finding.text)))
        yield findings
        shown = [] if differences else _main_tables(each.figures)
        for table in (*shown, *tables.slice_tables(each.figures, ("source", *by))):
            yield from _table(table)
    yield Text()


def _main_tables(figures: ModelFigures) -> list[FigureTable]:
    main = tables.set_table(figures.sets[0], figures) if len(figures.sets) == 1 else tables.overview(figures)
    benchmark = [tables.benchmark_table(figures.benchmark)] if figures.benchmark else []
    return [main, *benchmark, *map(tables.curve_table, figures.curves)]


def _table(table: FigureTable) -> Iterator[RenderableType]:
    drawn = Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, name in enumerate(table.header):
        # Headings of two lines leave more of 80 columns for the names.
        heading = Text("\n".join(name.rsplit(" ", 1)) if number else name)
        drawn.add_column(heading, justify="right" if number else "left", overflow="fold", header_style="dim")
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    yield from (Text(), Text(printable(table.title), style="bold"), drawn)
    if table.note:
        yield Text(printable(table.note))
