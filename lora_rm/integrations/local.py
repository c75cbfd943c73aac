"""The counterpart of `Client` for a model in this process."""

import copy
import pickle
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lora_rm.errors import ModelError
from lora_rm.records import Conversation
from lora_rm.scoring.results import Score
from lora_rm.scoring.scorer import Scorer
from lora_rm.text.rendering import Rendered

_LOADING = threading.Lock()


class Local:
    """A pickle of it holds no weights. The copy loads them at its first call, on a device that it can see."""

    def __init__(self, scorer: Scorer, *, normalize: bool) -> None:
        if scorer.allocator_cap:  # The policy shares this process, and its allocator.
            scorer = copy.copy(scorer)
            scorer.allocator_cap = None
        self._scorer: Scorer | None = scorer
        self._reload, self._max_length, self._normalize = scorer.reload, scorer.max_length, normalize
        self._identity = scorer.fingerprint()
        self.members = len(scorer.models)
        self.lowest = scorer.lowest_reward(normalize=normalize)

    def __getstate__(self) -> dict[str, Any]:
        if self._reload is None:
            raise pickle.PicklingError(
                "This reward function's model is only in memory, so another process cannot load it. "
                "Save it with save_pretrained, and give reward_function that folder."
            )
        return vars(self) | {"_scorer": None}

    def score(self, inputs: Sequence[Conversation] | Sequence[Rendered]) -> list[Score]:
        with _LOADING:
            if self._scorer is None:
                assert self._reload is not None
                scorer = self._reload()
                if scorer.fingerprint() != self._identity:
                    raise ModelError(
                        "This reward function's model has been replaced since the function was made. "
                        "Restore it, or call reward_function again."
                    )
                self._scorer, scorer.max_length = scorer, self._max_length
        encoded, refused = self._scorer.encode_for_policy(inputs)
        scores = self._scorer.scores(encoded, normalize=self._normalize)
        return [replace(score, refused=flag) for score, flag in zip(scores, refused, strict=True)]

    score_rendered = score
