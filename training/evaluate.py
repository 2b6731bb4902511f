"""Measures a demo model on scenes and key scripts it has not seen: `python -m training.evaluate`."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from training import flow, world
from training.media import contact_sheet
from training.playback import FP32, Player, Trial
from worldreel.engine.kernels import Kernels
from worldreel.engine.kernels.fp8 import FP8

FIRST_SEED = 1_000_000  # training draws every scene from one generator with a small seed
MINUTE = 81  # chunks: 969 frames
BF16 = Kernels(dtype=torch.bfloat16, cache_dtype=torch.bfloat16)
FAST = replace(BF16, fp8_linear=True, decoder_dtype=torch.bfloat16)
VARIANTS: dict[str, tuple[Kernels, dict[str, int]]] = {
    "fp32": (FP32, {}),
    "bf16": (BF16, {}),
    "fp8 matmuls": (FAST, {}),
    "no sink": (FP32, {"sink": 0}),
    "fp8 matmuls and attention": (replace(FAST, cache_dtype=FP8), {}),
    "short chunks": (FP32, {"chunk_frames": 1}),
    "3 steps": (FP32, {"steps": 3}),
    "2 steps": (FP32, {"steps": 2}),
    "1 step": (FP32, {"steps": 1}),
}
STEERED = ("fp32", "short chunks")  # what the player uses


def psnr(a: Tensor, b: Tensor) -> float:
    return float(10 * torch.log10(255**2 / (a.float() - b.float()).square().mean()))


def detail(frames: Tensor) -> float:
    """The mean step between neighbouring pixels. It falls as a picture fades or blurs, and rises with noise."""
    return float(frames.float().diff(dim=1).abs().mean() + frames.float().diff(dim=2).abs().mean())


def opening(player: Player, trials: int) -> dict[str, float]:
    """The first two chunks under moving keys, against the truth; and the same for the frozen first frame."""
    model, frozen = [], []
    for index in range(trials):
        trial = Trial.draw(FIRST_SEED + index, chunks=2, moving=True)
        truth = trial.truth()
        model.append(psnr(player.play(trial), truth))
        frozen.append(psnr(truth[:1], truth))
    gains = [a - b for a, b in zip(model, frozen, strict=True)]
    report = {"psnr": mean(model), "frozen_psnr": mean(frozen), "gain": mean(gains), "least_gain": min(gains)}
    return report | {"share_gaining_3_db": mean(gain >= 3 for gain in gains)}


def steering(player: Player, key: str, trials: int) -> dict[str, float]:
    """Walk at random for two chunks, then hold the key for one, and judge that chunk's optical flow."""
    speeds, truth_right = [], 0
    for index in range(trials):
        trial = Trial.draw(FIRST_SEED + 1000 * ord(key) + index, chunks=3)
        trial.keys[6:] = [key] * 3
        last, pitch = slice(-13, None), float(trial.poses()[-7, 3])
        seen, speed = flow.judge(player.play(trial)[last], pitch)
        if seen == key:
            speeds.append(speed)
        truth_right += flow.judge(trial.truth(last), pitch)[0] == key  # the judge itself is not perfect
    return {"right": len(speeds) / trials, "speed": mean(speeds or [0]), "right_on_truth": truth_right / trials}


def endurance(walks: list[Trial], played: Tensor, reference: Tensor | None) -> dict[str, float]:
    """The end of a minute of random keys. The scenery is invented by then, but should be as rich as the truth."""
    late = slice(-160, None, 4)
    details = [detail(frames[late]) / detail(walk.truth(late)) for walk, frames in zip(walks, played, strict=True)]
    report = {"last_10_s_detail": mean(details)}
    if reference is not None:
        report["first_10_s_psnr_to_fp32"] = psnr(played[:, :160], reference[:, :160])
        report["last_10_s_psnr_to_fp32"] = psnr(played[:, late], reference[:, late])
    return report


def look_shown(frames: Tensor, trial: Trial, which: slice) -> int:
    """The look in which the renderer's version of these frames is nearest."""
    return max(range(len(world.LOOKS)), key=lambda look: psnr(frames[which], trial.truth(which, look)))


def switching(player: Player) -> float:
    """Over every pair of looks, the share of switches that show by the end of their first chunk, and stay."""
    shown = []
    for before in range(len(world.LOOKS)):
        for after, name in enumerate(world.LOOKS):
            if after != before:
                trial = Trial.draw(FIRST_SEED + 20_000 + 4 * after + before, chunks=6)
                frames = player.play(trial, {3: f"A quiet walk through the hills, {name}."})
                looks = [look_shown(frames, trial, slice(at, at + 1)) for at in (32, 44, 68)]
                shown.append(looks == [before, after, after])
    return mean(shown)


def main(
    model: Annotated[str, typer.Option(help="demo, or a folder written by the trainer.")] = "demo",
    out: Annotated[Path, typer.Option(help="Where the contact sheets and report.json go.")] = Path("runs/evaluation"),
    trials: Annotated[int, typer.Option(min=1, max=999, help="For each key, and for the first two chunks.")] = 20,
    variant: Annotated[list[str] | None, typer.Option(help=f"Only these, of: {', '.join(VARIANTS)}.")] = None,
) -> None:
    if unknown := set(variant or ()) - VARIANTS.keys():
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(VARIANTS)}", param_hint="--variant")
    out.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"version": 1, "trials": trials}
    walks = [Trial.draw(FIRST_SEED + 10_000 + look, MINUTE) for look in range(len(world.LOOKS))]
    reference = None
    for name, (kernels, preset) in VARIANTS.items():
        if variant and name not in variant:
            continue
        player = Player(model, kernels, **preset)
        played = torch.stack([player.play(walk) for walk in walks])
        sheet = contact_sheet(list(played[:, ::120]), [f"{7.5 * column:g} s" for column in range(9)])
        sheet.save(out / f"{name.replace(' ', '-')}.png")
        report[name] = {"opening": opening(player, trials)}
        if name in STEERED:
            report[name]["keys"] = {key: steering(player, key, trials) for key in flow.KEYS}
            report[name]["switches"] = switching(player)
        same_noise = not preset.keys() & {"steps", "chunk_frames"}
        report[name] |= endurance(walks, played, reference if same_noise else None)
        reference = played if name == "fp32" else reference
        print(name, json.dumps(report[name]), flush=True)
        (out / "report.json").write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    typer.run(main)
