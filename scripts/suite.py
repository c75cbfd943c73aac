"""Train and test on several public sets, and compare with stored results.

    python scripts/suite.py DATA RESULTS/before --labels 30 300 --seeds 0 1
    python scripts/suite.py DATA RESULTS/after --labels 30 300 --seeds 0 1 --against RESULTS/before

DATA holds SET_train.jsonl.gz and SET_test.jsonl.gz for the sets in docs/results.md. Each run's predictions
are stored, and a run that is stored is not repeated. Tune with the default `--part dev`, which judges by
other prompts of the training files and leaves two sets out, and use `--part test` at the end. For that,
`--against scripts/suite_baseline` compares with the figures in the manual.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import numpy as np
import suite_contenders
from suite_sets import SETS, TUNING, draw, figures, prompt_of

from lora_rm.config.loading import parse_assignments

_RESAMPLES = 300


def stored_run(options, name, labels, seed):
    rows, judged = draw(options.data, name, labels, seed, options.part)
    path = options.results / f"{name}-{labels}-{seed}-{options.part}.json"
    if not path.exists():
        settings = {"model.name": options.model, "train.seed": seed} | parse_assignments(options.set)
        cache = nullcontext()
        if options.cache:
            settings["train.epochs"], cache = 0, suite_contenders.cached_features(options.cache)
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr), cache:
            began = time.process_time()
            predict, summary = getattr(suite_contenders, options.contender)(rows, settings, Path(folder))
            result = {"labels": len(rows), "seconds": time.process_time() - began, "summary": summary}
            if options.probes:
                result["probes"] = suite_contenders.probes(Path(folder), judged, settings, options.probes)
            path.write_text(json.dumps(result | {"predictions": list(map(float, predict(judged)))}))
    return judged, path


def difference(judged, own, other):
    """Of each figure, averaged over the seeds: the difference, and its standard error over prompts."""

    def on(rows):
        part = [judged[at] for at in rows]
        return np.mean(
            [
                np.subtract(figures(part, a[rows]), figures(part, b[rows]))
                for a, b in zip(own, other, strict=True)
            ],
            0,
        )

    prompts = np.unique(list(map(prompt_of, judged)), return_inverse=True)[1]
    groups = [np.flatnonzero(prompts == each) for each in range(prompts.max() + 1)]
    drawn = np.random.default_rng(0).integers(len(groups), size=(_RESAMPLES, len(groups)))
    resampled = [on(np.concatenate([groups[at] for at in row])) for row in drawn]
    return on(np.arange(len(judged))), np.std(resampled, axis=0)


def line_of(options, name, labels):
    """The table's line, and the differences in it."""
    judged, paths = zip(*(stored_run(options, name, labels, seed) for seed in options.seeds), strict=True)
    runs = [json.loads(path.read_bytes()) for path in paths]
    own = [np.array(run["predictions"]) for run in runs]
    quality, loss = np.mean([figures(judged[0], each) for each in own], axis=0)
    seconds = np.mean([run["seconds"] for run in runs])
    line = f"{name:14}{runs[0]['labels']:>6}{quality:9.3f}{loss:7.3f}{seconds:7.0f}"
    if options.probes:
        fooled = {kind: np.mean([run["probes"][kind] for run in runs]) for kind in runs[0]["probes"]}
        print("  fooled by", ", ".join(f"{kind} {share:.0%}" for kind, share in fooled.items()))
    if not (options.against and all((options.against / path.name).exists() for path in paths)):
        return line, None
    others = [json.loads((options.against / path.name).read_bytes()) for path in paths]
    change, error = difference(judged[0], own, [np.array(run["predictions"]) for run in others])
    ratio = seconds / np.mean([run["seconds"] for run in others])
    line += "".join(f"  {each:+.3f} ±{2 * spread:.3f}" for each, spread in zip(change, error, strict=True))
    return f"{line}  x{ratio:.2f}", (*change, ratio)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--against", type=Path, help="other results, to print paired differences from")
    parser.add_argument("--part", choices=["dev", "test"], default="dev")
    parser.add_argument("--sets", nargs="+", choices=[*SETS, "dialogue-all", "truthful-gold"])
    parser.add_argument("--labels", nargs="+", type=int, default=[30, 300, 2000])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--contender", choices=["ours", "trl", "words"], default="ours")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE")
    parser.add_argument("--cache", type=Path, help="a file for one backbone's features; fits only the head")
    parser.add_argument("--probes", type=int, default=0, help="prompts to probe for reward hacking")
    options = parser.parse_args(arguments)
    logging.getLogger("lora_rm").setLevel("ERROR")
    options.results.mkdir(parents=True, exist_ok=True)

    print("set           labels  quality   loss  CPU s  then the differences in each, with 95% intervals")
    for labels in options.labels:
        names = options.sets or (SETS if options.part == "test" else TUNING)
        changes = []
        for name in names:
            line, change = line_of(options, name, labels)
            print(line, flush=True)
            changes += [change] if change else []
        if changes:
            print(
                "mean of {}: {:+.3f} quality, {:+.3f} loss, x{:.2f}".format(
                    len(changes), *np.mean(changes, 0)
                )
            )


if __name__ == "__main__":
    main()
