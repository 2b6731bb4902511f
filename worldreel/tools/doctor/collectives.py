"""The engine's collectives: their values, and the time of one block's exchange."""

import sys
import time

import torch

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.ranks.joining import LINK_ADVICE
from worldreel.tools.doctor import Finding
from worldreel.tools.doctor.processes import check_on_ranks, run_as_rank

ADVICE = f"Ranks meet over the loopback interface, so it must be up. {LINK_ADVICE}"
TIMED_EXCHANGES = 20


def check_collectives(config: EngineConfig, spec: ModelSpec) -> Finding:
    if config.ranks == 1:
        return Finding("collectives", True, "one rank needs none; give --ranks to check more")
    return check_on_ranks("collectives", __name__, config, spec, ADVICE)


def wrong_collectives(group: Group, device: torch.device) -> list[str]:
    rank, ranks = group.rank, torch.arange(group.size, device=device, dtype=torch.float32)[:, None]
    mine = torch.full((1,), rank + 1.0, device=device)
    results = {
        "exchange": (group.exchange(100 * rank + ranks), 100 * ranks + rank),
        "gather": (group.gather(mine), ranks + 1),
    }
    return [name for name, (got, wanted) in results.items() if not torch.equal(got, wanted)]


def try_collectives(config: EngineConfig, spec: ModelSpec, device: torch.device, group: Group) -> str:
    if wrong := wrong_collectives(group, device):
        sys.exit(f"wrong values from {', '.join(wrong)}")

    # This is the size of a block's packed q, k and v.
    tokens = spec.preset.chunk_frames * spec.grid(config.largest).tokens_per_rank(group.size)
    sent = torch.full((group.size, tokens * 3 * spec.dit.dim // group.size), group.rank, device=device).bfloat16()
    group.exchange(sent).sum().item()  # reading a value waits for the device
    started = time.perf_counter()
    for _ in range(TIMED_EXCHANGES):
        received = group.exchange(sent)
    senders = received[:, -1].tolist()
    ms = 1000 * (time.perf_counter() - started) / TIMED_EXCHANGES
    if senders != list(range(group.size)):
        sys.exit("wrong values from a large exchange")
    library = "NCCL" if device.type == "cuda" else "gloo"
    return f"{group.size} ranks on {library} agree; {sent.nbytes / 1e6:.1f} MB each in {ms:.2f} ms"


def main() -> None:
    run_as_rank(try_collectives)
