"""The training loop that every stage shares: schedule, checkpoints, resuming, and a timing receipt."""

import json
import math
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from training.optimizer import Optimizer, has_bf16
from worldreel.engine.errors import InputError

VERSION = 1
WARMUP_STEPS = 5  # after the compiling step; left out of the percentiles
LOG_EVERY = 100
CHECKPOINT_EVERY = 500


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    rate: float
    cooldown: float  # the share of the steps over which the rate falls to nothing
    batch: int
    accumulate: int = 1  # steps to an update; on a CPU an update costs a third as much as a batch

    def scaled(self, length: float) -> "Stage":
        return replace(self, steps=math.ceil(self.steps * length))

    def rate_at(self, step: int) -> float:
        cooling = (self.steps - step) / (self.cooldown * self.steps) if self.cooldown else 1.0
        return self.rate * min(1.0, (step + 1) / 100, cooling)


class Timings:
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    @contextmanager
    def measure(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.steps[-1][part] = time.perf_counter() - start

    def receipt(self, batch: int) -> dict[str, Any]:
        measured = self.steps[1 + WARMUP_STEPS :]
        report: dict[str, Any] = {
            "compile_s": self.steps[0]["compute"],
            "warmup_steps": len(self.steps) - 1 - len(measured),
            "warmup_s": sum(sum(step.values()) for step in self.steps[1 : 1 + WARMUP_STEPS]),
            "measured_steps": len(measured),
        }
        if not measured:
            return report
        for part in ("compute", "data_wait", "checkpoint", "logging"):
            if seconds := [step[part] for step in measured if part in step]:
                report[f"{part}_ms"] = {f"p{q}": 1000 * float(np.percentile(seconds, q)) for q in (50, 90, 99)}
        total = sum(sum(step.values()) for step in measured)
        saving = sum(step.get("checkpoint", 0.0) for step in measured)
        report["measured_s"] = total
        report["samples_per_s"] = batch * len(measured) / total
        report["samples_per_s_without_checkpoints"] = batch * len(measured) / (total - saving)
        return report


def read_checkpoint(path: Path) -> dict[str, Any]:
    saved = torch.load(path, map_location="cpu", weights_only=True)
    if saved.get("version") != VERSION:
        raise InputError(f"{path} is not a version {VERSION} training checkpoint", "run")
    return saved


def train(
    stage: Stage,
    model: nn.Module,
    batch: Callable[[], tuple[Tensor, ...]],
    run: Path,
    *,
    device: torch.device,
    compiled: bool,
    feedback: Callable[[dict[str, Tensor]], None] | None = None,
    data_state: dict[str, Tensor] | None = None,
) -> None:
    """Train `model`, carrying on from the stage's checkpoint in `run` if there is one.

    The model returns named tensors. The scalars are losses, which are summed; `feedback` sees them all.
    `data_state` holds whatever `batch` remembers between steps, and is saved and restored with the weights.
    """
    path = run / f"{stage.name}.pt"
    model.to(device)
    optimizer = Optimizer(model)
    data_state = {} if data_state is None else data_state
    start, receipts = 0, []
    if path.exists():
        saved = read_checkpoint(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.set_rng_state(saved["random"])
        data_state.update(saved["data"])
        start, receipts = saved["step"], saved["receipts"]

    forward = torch.compile(model, dynamic=False) if compiled else model
    timings, losses = Timings(), defaultdict(list)
    machine = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    setup = {**asdict(stage), "first_step": start, "device": machine, "threads": torch.get_num_threads()}
    setup |= {"torch": str(torch.__version__), "compiled": compiled, "bf16": has_bf16(device)}
    for step in range(start, stage.steps):
        timings.steps.append({})
        with timings.measure("data_wait"):
            inputs = [tensor.to(device) for tensor in batch()]
        with timings.measure("compute"):
            with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
                outputs = forward(*inputs)
            terms = {name: value for name, value in outputs.items() if value.ndim == 0}
            torch.stack(list(terms.values())).sum().backward()
            if (step + 1) % stage.accumulate == 0:
                optimizer.step(stage.rate_at(step))
            if feedback:
                feedback({name: value.detach().cpu() for name, value in outputs.items()})
            for name, value in terms.items():
                losses[name].append(value.item())

        done = step + 1
        if done % LOG_EVERY == 0 or done == stage.steps:
            with timings.measure("logging"):
                means = " ".join(f"{name} {np.mean(values):.4f}" for name, values in losses.items())
                print(f"{time.strftime('%X')} {stage.name} {done}/{stage.steps} {means}", flush=True)
                losses.clear()
        if done % CHECKPOINT_EVERY == 0 or done == stage.steps:
            with timings.measure("checkpoint"):
                state = {"version": VERSION, "step": done, "model": model.state_dict(), "data": data_state}
                state |= {"optimizer": optimizer.state_dict(), "random": torch.get_rng_state()}
                state["receipts"] = [*receipts, setup | timings.receipt(stage.batch)]
                torch.save(state, path.with_suffix(".partial"))
                path.with_suffix(".partial").replace(path)
            receipt = {"version": VERSION, "runs": [*receipts, setup | timings.receipt(stage.batch)]}
            (run / f"{stage.name}-receipt.json").write_text(json.dumps(receipt, indent=2) + "\n")
    model.cpu()
