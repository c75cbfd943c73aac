"""Plot quality against labels from suite.py's test results.

python scripts/suite_plot.py DATA docs/suite.png lora_rm=RESULTS/ours TRL=RESULTS/trl
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from suite_sets import SETS, draw, figures

_METRICS = {"chosen": "accuracy", "label": "AUC", "rating": "Spearman"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("results", nargs="+", metavar="NAME=FOLDER")
    options = parser.parse_args(arguments)

    figure, lines = Figure(figsize=(9, 5), layout="constrained"), {}
    for axes, name in zip(figure.subplots(2, 3, sharex=True).flat, SETS, strict=True):
        judged = draw(options.data, name, 0, 0, "test")[1]
        for colour, (title, folder) in enumerate(each.split("=", 1) for each in options.results):
            points = defaultdict(list)
            for path in Path(folder).glob(f"{name}-[0-9]*-test.json"):
                run = json.loads(path.read_bytes())
                points[run["labels"]].append(figures(judged, np.array(run["predictions"]))[0])
            sizes = sorted(points)
            [lines[title]] = axes.plot(sizes, [np.mean(points[size]) for size in sizes], f"o-C{colour}")
        metric = next(_METRICS[column] for column in _METRICS if column in judged[0])
        axes.set(title=name, ylabel=metric, xscale="log")
        axes.set_xticks([30, 300, 2000], ["30", "300", "2,000"])
        axes.grid(alpha=0.3)
    figure.supxlabel("labels")
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=len(lines), frameon=False)
    figure.savefig(options.output, dpi=90)


if __name__ == "__main__":
    main()
