"""The engine's collectives, on processes that take their devices and meet as its ranks do."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.graphs import cuda_recorder
from worldreel.engine.device.group import Group
from worldreel.engine.link.messages import Load
from worldreel.engine.link.process import describe_exit, end_rank, local_variables, spawn_rank
from worldreel.engine.ranks.joining import LINK_ADVICE, join_group, take_device
from worldreel.engine.shapes import tokens_per_rank
from worldreel.tools.doctor import Finding

PATIENCE_S = 120
ADVICE = f"Ranks meet over the loopback interface, so it must be up. {LINK_ADVICE}"


def check_collectives(config: EngineConfig, spec: ModelSpec) -> Finding:
    if config.ranks == 1:
        return Finding("collectives", True, "one rank needs none; give --ranks to check more")
    with tempfile.TemporaryDirectory(prefix="worldreel-") as folder:
        load = Load(config=config, spec=spec, store=Path(folder) / "store", group_id="doctor")
        logs = [Path(folder) / f"rank{rank}.log" for rank in range(config.ranks)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                with log.open("wb") as output:
                    variables = local_variables(rank, config.ranks)
                    processes.append(spawn_rank(load.model_dump_json(), variables, __name__, output))
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.05)
        finally:
            for process in processes:
                end_rank(process)
        last_lines = [log.read_text(errors="replace").strip().rpartition("\n")[2] for log in logs]
    for rank, code in enumerate(codes):
        if code:
            what = f"did not finish in {PATIENCE_S} s" if code == -signal.SIGALRM else describe_exit(code)
            return Finding("collectives", False, f"rank {rank} {what}: {last_lines[rank]}", ADVICE)
    return Finding("collectives", True, last_lines[0])


def wrong_collectives(group: Group, device: torch.device) -> list[str]:
    rank, ranks = group.rank, torch.arange(group.size, device=device, dtype=torch.float32)[:, None]
    mine = torch.full((1,), rank + 1.0, device=device)
    results = {
        "exchange": (group.exchange(100 * rank + ranks), 100 * ranks + rank),
        "gather": (group.gather(mine), ranks + 1),
    }
    return [name for name, (got, wanted) in results.items() if not torch.equal(got, wanted)]


def main() -> None:
    """One rank. Its last line of output is its result."""
    signal.alarm(PATIENCE_S)  # ends a rank that hangs, even if the doctor has gone
    load = Load.model_validate_json(sys.argv[1])
    config, spec = load.config, load.spec
    assert spec is not None
    device = take_device(config, int(os.environ["RANK"]), config.ranks)
    group, cuda = join_group(load, device), device.type == "cuda"
    if wrong := wrong_collectives(group, device):
        sys.exit(f"wrong values from {', '.join(wrong)}")

    # A block's packed q, k and v. On a GPU it is replayed from a graph, as it is in a chunk.
    values = spec.preset.chunk_frames * tokens_per_rank(config.largest, group.size) * 3 * spec.dit.dim // group.size
    sent = torch.full((group.size, values), group.rank, device=device, dtype=torch.bfloat16)
    received, repeats = group.exchange(sent), 20

    def exchange() -> None:
        received.copy_(group.exchange(sent))

    run = cuda_recorder()(exchange) if cuda and not config.eager else exchange
    received.fill_(-1).sum().item()  # reading a value waits for the device
    started = time.perf_counter()
    for _ in range(repeats):
        run()
    senders = received[:, -1].tolist()
    ms = 1000 * (time.perf_counter() - started) / repeats
    if senders != list(range(group.size)):
        sys.exit("wrong values from a large exchange")
    group.gather(sent[0, :1]).tolist()  # nobody leaves while another still reads
    print(f"{group.size} ranks on {'NCCL' if cuda else 'gloo'} agree; {sent.nbytes / 1e6:.1f} MB each in {ms:.2f} ms")
    sys.stdout.flush()
    os._exit(0)  # NCCL's teardown can hang on a captured graph
