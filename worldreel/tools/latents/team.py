"""The ranks that torchrun started. They exchange no tensors, only a little JSON through its key-value store."""

import json
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

# A rank may finish long before another. If one dies, torchrun ends the rest.
PATIENCE = timedelta(days=7)


class Team:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            store, self.rank, self.size = next(dist.rendezvous("env://", timeout=PATIENCE))
            # The store outlives a restart of the ranks, and their old messages with it.
            self._store = dist.PrefixStore(f"latents/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)

    def share(self, topic: str, value: Any = None) -> list[Any]:
        """Wait for every rank, and return each one's value."""
        return self._exchange(topic, value, receive=True)

    def gather(self, topic: str, value: Any) -> list[Any]:
        """As `share` on rank 0. The other ranks get nothing and do not wait."""
        return self._exchange(topic, value, receive=self.rank == 0)

    def _exchange(self, topic: str, value: Any, receive: bool) -> list[Any]:
        if self.size == 1:
            return [value]
        self._store.set(f"{topic}/{self.rank}", json.dumps(value))
        return [json.loads(self._store.get(f"{topic}/{rank}")) for rank in range(self.size) if receive]
