import pytest
import torch

from lora_rm.errors import ConfigError
from lora_rm.training.distributed import join_processes


def test_two_processes_cannot_be_put_on_one_card(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(ConfigError, match=r"cuda:0.*cuda:1"), join_processes(torch.device("cuda:0")):
        pass
