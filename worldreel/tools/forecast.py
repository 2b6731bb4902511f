"""`worldreel ledger --predict --gpu NAME`: the planner's answer, as JSON and in words."""

from typing import Any

from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.ledger import planner
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.ledger.peaks import named_card
from worldreel.engine.ledger.report import predicted_report

SCOPE = "A projection from shapes and assumed rates, for a full window and new camera moves. Nothing ran on a GPU."


def forecast_report(config: EngineConfig, gpu: str) -> dict[str, Any]:
    """The prediction for any GPU, with what follows from this one."""
    card = named_card(gpu)
    if config.device not in ("auto", "cuda"):
        raise InputError("--gpu plans for one card for each rank", "device")
    if config.fp8_attention and card.capability[0] != 9:
        raise InputError("needs FlashAttention-3 on a Hopper GPU", "fp8_attention")
    spec, hardware = planner.planned_model(config), planner.Hardware.of(card)
    expected = planner.forecast(spec, config, hardware)
    placement, fits = expected.placement, expected.placement.fits
    report = predicted_report(spec, config, config.largest)
    report["run"]["device_name"] = f"NVIDIA {card.name}"
    return report | {
        "scope": SCOPE,
        "memory_bytes_per_rank": vars(plan_memory(spec, config, config.largest, True, card.capability)),
        "fits": fits,
        "streams": placement.slots if fits else 0,
        "most_streams": placement.most_slots,
        "real_time_streams": min(placement.slots, int((expected.fps or 0) / planner.REAL_TIME_FPS)) if fits else 0,
        "needed_bytes": placement.needed_bytes,
        "free_bytes": hardware.free,
        "placement": placement.summary,
        "projected_chunk_ms": sum(expected.parts_ms.values()) if fits else None,
        "projected_parts_ms": expected.parts_ms if fits else None,
        "projected_fps": expected.fps if fits else None,
        "slowest_chunk_ms": expected.slowest_ms if fits else None,
        "slowest_fps": expected.slowest_fps if fits else None,
        "suggestions": [each._asdict() for each in planner.suggest(spec, config, hardware)],
    }


def print_forecast(report: dict[str, Any]) -> None:
    run = report["run"]
    print(f"{run['model']} on {run['ranks']} x {run['device_name']}, {run['precision']}, {report['size']}")
    print(report["scope"])
    memory = f"{report['needed_bytes'] / 1e9:.1f} GB of the {report['free_bytes'] / 1e9:.1f} GB free on each card"
    if report["fits"]:
        parts = ", ".join(f"{name} {ms:.0f}" for name, ms in report["projected_parts_ms"].items() if ms >= 0.5)
        live = report["real_time_streams"]
        pace = f"slower than real time ({planner.REAL_TIME_FPS} fps)"
        if live:
            always = report["slowest_fps"] >= live * planner.REAL_TIME_FPS
            pace = f"real time for {live} at once" + ("" if always else " in the best case")
        print(f"\nIt fits, in {memory}. {report['placement']}")
        print(f"Streams: {report['streams']} (--max-streams can be up to {report['most_streams']})")
        print(f"Speed: {report['slowest_fps']:.1f} to {report['projected_fps']:.1f} fps, {pace}")
        print(f"A chunk: {report['projected_chunk_ms']:.0f} to {report['slowest_chunk_ms']:.0f} ms (at best: {parts})")
    else:
        print(f"\nIt does not fit: it needs at least {memory}.")
    for suggestion in report["suggestions"]:
        print(f"\n{planner.Suggestion(**suggestion)}")
