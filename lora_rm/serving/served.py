"""The model that the server answers with, and how another takes its place."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lora_rm.artifacts.locate import locate
from lora_rm.errors import ConfigError, LoraRMError
from lora_rm.model.allocator import available_memory
from lora_rm.records import digest
from lora_rm.scoring.results import check_worst_case
from lora_rm.scoring.scorer import Scorer

logger = logging.getLogger(__name__)

# All of the blocks, however many there are.
_OFF_THE_CARD = {"model.host_blocks": 10**6, "model.host_embeddings": True}
# With less beside its weights, a model leaves some of them in host memory for good.
_ROOM_TO_SCORE = 2**31


@dataclass(frozen=True)
class About:
    """What replies say of a model. It holds no weights, so a request does not keep an old model alive."""

    name: str
    members: int
    max_length: int
    lowest: dict[bool, float]
    """The floor of rewards in RL, by whether they are normalized."""


@dataclass
class Served:
    """Once the server runs, only the batcher's thread uses `scorer` and calls `reload`."""

    load: Callable[[Mapping[str, Any]], Scorer]
    """Reads the model's folder, with these settings over the user's."""
    names: Sequence[str]
    normalize: bool = False
    worst_case: bool = False
    overlong: str = "lowest"

    def __post_init__(self) -> None:
        self.reload_failed = False
        self._take({})

    def reload(self) -> None:
        """A model is let go only for one that has loaded and scored, so there always is one to answer with.

        Where the card has no room for two, the new one first does that from host memory.
        """
        self.reload_failed = False
        try:
            if not self._has_room_for_another():
                self._take(_OFF_THE_CARD)
            self._take({})
        except Exception as error:
            reason = str(error) if isinstance(error, LoraRMError) else repr(error)
            logger.error("Loading failed, and %s goes on serving: %s", self.about.name, reason)
            self.reload_failed = True
        else:
            logger.info("Now serving %s.", self.about.name)
        gc.collect()  # A model holds reference cycles.
        self.scorer.size_passes()

    def _has_room_for_another(self) -> bool:
        model = self.scorer.models[0]
        if model.device.type != "cuda":
            return True
        room = available_memory(model.device) - _ROOM_TO_SCORE
        return not model.config.model.memory and room > self.scorer.held_bytes()

    def _take(self, settings: Mapping[str, Any]) -> None:
        scorer = self.load(settings)
        check_worst_case(self.worst_case, len(scorer.models))
        lowest = {self.normalize: scorer.lowest_reward(normalize=self.normalize)}
        with suppress(ConfigError):  # The model may have nothing to normalize by.
            lowest[True] = scorer.lowest_reward(normalize=True)
        name = f"{'+'.join(map(_short_name, self.names))}@{_version(scorer)}"
        self.scorer, self.about = scorer, About(name, len(scorer.models), scorer.max_length, lowest)


def _short_name(name: str) -> str:
    """A Hub id, or a folder's own name: anyone who reaches the server may read it."""
    if not Path(name).expanduser().exists():
        return name
    location = locate(name)
    return (location.run_folder or location.folder).resolve().name.encode(errors="replace").decode()


def _version(scorer: Scorer) -> str:
    """Another program's model has no reference rewards in its manifest, so it goes by today's."""
    is_ours = all(manifest.probes for manifest in scorer.manifests)
    rewards = None if is_ours else scorer.probe_values().round(2).tolist()
    return f"{digest([scorer.fingerprint(), rewards]):016x}"[-8:]
