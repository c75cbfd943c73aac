"""Where a model disagrees with the labels, the most confident first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lora_rm.data.examples import Floats, Mask, TextExamples
from lora_rm.evaluation.assessment import Assessment
from lora_rm.evaluation.sets import JudgmentSet
from lora_rm.metrics import sigmoid
from lora_rm.records import Conversation


class Mistake(dict[str, Any]):
    """The fields that are written for it. Its attributes serve to explain it and to find its row."""

    def __init__(
        self, fields: Mapping[str, Any], conversations: Sequence[Conversation], columns: Mapping[str, Any]
    ) -> None:
        super().__init__(fields)
        self.conversations = conversations
        """The chosen and the rejected one, or the labelled one."""
        self.columns = columns
        """The short values of its row that play no role."""


def find_mistakes(model: Assessment) -> Iterator[Mistake]:
    """Comparisons that labels imply are left out: they are in no row, and the labels are listed."""
    found = []
    for judged in model.sets():
        if judged.subject.kind == "comparison" and judged.subject.attribute:
            offset, slope = model.readout.line_of(judged.subject.attribute)
            judged = replace(judged, outputs=offset + abs(slope) * judged.outputs)
        is_wrong, losses = _errors(judged)
        found += [(losses[index], judged, index) for index in np.flatnonzero(is_wrong)]
    for _, judged, index in sorted(found, key=lambda each: -each[0]):
        yield _mistake(model, judged.select([index]))


def _errors(judged: JudgmentSet[TextExamples]) -> tuple[Mask, Floats]:
    """Which judgments the model is wrong on, and their losses, which put all kinds on one scale."""
    value = judged.examples.value
    if judged.subject.kind == "rating":
        deviations = np.abs(judged.predicted - value) / (value.std() or 1.0)
        return deviations > 1, deviations**2 / 2
    against = judged.predicted * np.sign(0.5 - value)
    return against > 0, np.logaddexp(0, against)


def _mistake(model: Assessment, one: JudgmentSet[TextExamples]) -> Mistake:
    """Of a comparison, `chosen` is the side that the label prefers, so `reward_gap` is negative."""
    data, subject, conversations = one.examples, one.subject, model.data.conversations
    source, row = data.source_names[data.source[0]], int(data.judgments["row"][0])
    fields: dict[str, Any] = {"model": model.name, "source": source, "row": row}
    if subject.kind == "comparison":
        ids = data.winners_and_losers()[:, 0]
        chosen, rejected = one.outputs[ids].tolist()
        if subject.attribute:
            fields["attribute"] = subject.attribute
        fields |= {"reward_gap": chosen - rejected, "chosen_reward": chosen, "rejected_reward": rejected}
        names = ["chosen", "rejected"]
    else:
        ids, names = data.response, ["response"]
        fields |= {"attribute": subject.attribute or None, "kind": subject.kind}
        if subject.kind == "rating":
            fields |= {"label": data.sign * data.value.item(), "prediction": data.sign * one.predicted.item()}
        else:
            fields |= {"label": "good" if one.good[0] else "bad", "prediction": sigmoid(one.predicted).item()}
        fields["reward"] = model.rewards[ids].item()
    judged = [conversations[each] for each in ids]
    fields["prompt"] = judged[0].prompt
    fields |= {name: each.response for name, each in zip(names, judged, strict=True)}
    return Mistake(fields, judged, data.row_columns()[0])
