"""Runs a check on processes that take their devices and meet as the engine's ranks do."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.config import EngineConfig
from worldreel.engine.device.group import Group
from worldreel.engine.link.messages import Load
from worldreel.engine.link.process import describe_exit, end_rank, local_variables, spawn_rank
from worldreel.engine.ranks.joining import join_group, take_device
from worldreel.tools.doctor import Finding

PATIENCE_S = 300
RankCheck = Callable[[EngineConfig, ModelSpec, torch.device, Group], str]


def check_on_ranks(name: str, module: str, config: EngineConfig, spec: ModelSpec, advice: str) -> Finding:
    """Start `module` once for each rank. Its `main` must call `run_as_rank`."""
    with tempfile.TemporaryDirectory(prefix="worldreel-") as folder:
        load = Load(config=config, spec=spec, store=Path(folder) / "store", group_id="doctor")
        logs = [Path(folder) / f"rank{rank}.log" for rank in range(config.ranks)]
        processes = []
        try:
            for rank, log in enumerate(logs):
                with log.open("wb") as output:
                    variables = local_variables(rank, config.ranks)
                    processes.append(spawn_rank(load.model_dump_json(), variables, module, output))
            while None in (codes := [process.poll() for process in processes]) and not any(codes):
                time.sleep(0.05)
        finally:
            for process in processes:
                end_rank(process)
        last_lines = [log.read_text(errors="replace").strip().rpartition("\n")[2] for log in logs]
    for rank, code in enumerate(codes):
        if code:
            what = f"did not finish in {PATIENCE_S} s" if code == -signal.SIGALRM else describe_exit(code)
            return Finding(name, False, f"rank {rank} {what}: {last_lines[rank]}", advice)
    return Finding(name, True, last_lines[0])


def run_as_rank(check: RankCheck) -> NoReturn:
    """The check returns what it found, or exits with the reason why it failed. Either is the last line of output."""
    signal.alarm(PATIENCE_S)  # ends a rank that hangs, even if the doctor has gone
    load = Load.model_validate_json(sys.argv[1])
    assert load.spec is not None
    device = take_device(load.config, int(os.environ["RANK"]), load.config.ranks)
    group = join_group(load, device)
    found = check(load.config, load.spec, device, group)
    group.gather(torch.zeros(1, device=device)).tolist()  # nobody leaves while another still reads
    print(found, flush=True)
    os._exit(0)  # NCCL's teardown can hang on a captured graph
