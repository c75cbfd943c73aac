"""How close does a model trained on a flawed judge's labels come to one trained on the true labels?

    python -m scripts.judge_experiment label TRAIN_PAIRS FOLDER
    python -m scripts.judge_experiment train TEST_PAIRS FOLDER

The judge is the tests' stand-in. It answers from the true labels, but holds the wrong view of one pair in
ten, whatever the order, and in one call in five says A without looking.
"""

import argparse
import random
from pathlib import Path

import lora_rm
from lora_rm.config.data import Source
from lora_rm.data.sources.stream import read_rows
from lora_rm.data.writing import write_table
from tests.labelling.stand_in import MODEL, serving

WRONG, FIRST_ANYWAY = 0.1, 0.2


def label(path: str, folder: Path, count: int) -> None:
    rng, rows = random.Random(0), [row.fields for row in read_rows(Source(path=path))]
    rng.shuffle(rows)
    pairs = list({row["prompt"].strip(): row for row in rows}.values())[:count]
    better = {pair["prompt"].strip(): pair["chosen"].strip() for pair in pairs}
    unlabelled = [
        {"prompt": pair["prompt"], "responses": rng.sample([pair["chosen"], pair["rejected"]], 2)}
        for pair in pairs
    ]

    def reply(call) -> str:
        first = call.responses[0].strip()
        if random.Random(call.prompt + first).random() < FIRST_ANYWAY:
            return "A"
        is_wrong = random.Random(call.prompt).random() < WRONG
        return "A" if (first == better[call.prompt.strip()]) != is_wrong else "B"

    folder.mkdir(parents=True)
    write_table(folder / "true.jsonl", pairs)
    (guideline := folder / "guideline.md").write_text("Prefer the response that is right.", "utf-8")
    with serving(reply) as judge:
        given = {"judge": judge.url, "judge_model": MODEL, "guideline": guideline}
        lora_rm.label(unlabelled, output=folder / "judged.jsonl", **given)
        # With the true labels beside them, the same answers give the judge's agreement.
        lora_rm.label(folder / "true.jsonl", output=folder / "checked.jsonl", **given)


def train(path: str, folder: Path, model: str) -> None:
    runs = [folder / name for name in ("true", "judged")]
    for run in runs:
        lora_rm.train(model=model, data=f"{run}.jsonl", output=run, resume=True)
    result = lora_rm.evaluate(runs, path, probes=0)
    for each in result["models"]:
        print(f"{each['model']}: accuracy {each['accuracy']:.3f}, loss {each['loss']:.3f}")
    lead = result["differences"][0]
    print(
        "judged minus true: {:+.3f} (95% interval {:+.3f} to {:+.3f})".format(
            lead["difference"], *lead["interval"]
        )
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["label", "train"])
    parser.add_argument("pairs", help="rows of prompt, chosen and rejected")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if arguments.step == "label":
        label(arguments.pairs, arguments.folder, arguments.count)
    else:
        train(arguments.pairs, arguments.folder, arguments.model)
