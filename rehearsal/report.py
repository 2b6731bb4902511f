"""A case's figures, and what is wrong with them."""

from collections import defaultdict

from rich.console import Console
from rich.table import Table

from rehearsal.perform import Performance
from rehearsal.tape import Entry, Total, play
from worldreel.engine.ledger.cost import HOST_MS
from worldreel.engine.ledger.peaks import Card
from worldreel.engine.ledger.planner import Hardware, forecast

PARTS = {"decode": "Decoder", "conditioning": "Encoder", "upscale": "Upscaler"}  # the rest are the DiT's
FAMILIES = {"linear": "matmuls", "attention": "attention", "conv": "convolutions", "pass": "passes"}


def totals(tape: list[Entry], card: Card, by_kernel: bool = False) -> dict[str, Total]:
    rows: dict[str, Total] = defaultdict(Total)
    for (stage, family, name), total in play(tape, card).items():
        label = f"{PARTS.get(stage, 'DiT')} {FAMILIES.get(family, 'exchanges')}"
        rows[f"{label}: {name[:70]}" if by_kernel else label] += total
    return dict(sorted(rows.items()))


def chunk_ms(tape: list[Entry], card: Card) -> float:
    return HOST_MS + sum(total.ms for total in play(tape, card).values())


def print_counts(done: Performance, card: Card, by_kernel: bool) -> None:
    """The camera layers are what a chunk of new moves does beyond one with held keys."""
    rows = totals(done.held_keys, card, by_kernel)
    for label, total in totals(done.new_moves, card, by_kernel).items():
        camera = total - rows.get(label, Total())
        if camera.launches:
            rows[label.replace("DiT", "Camera", 1)] = camera
    table = Table("A steady chunk on rank 0", "Launches", "GB", "TFLOP", "Projected ms", box=None)
    for label, total in rows.items():
        if total.ms >= 0.05 or total.bytes >= 5e7:
            figures = total.bytes / 1e9, total.flops / 1e12, total.ms
            table.add_row(label, str(total.launches), *(f"{figure:.1f}" for figure in figures))
    Console(width=160, markup=False, highlight=False).print(table)
    new, held = chunk_ms(done.new_moves, card), chunk_ms(done.held_keys, card)
    print(f"Projected chunk: {new:.0f} ms with new camera moves, {held:.0f} ms with known ones ({HOST_MS} on the host)")


def report(done: Performance, card: Card, by_kernel: bool) -> list[str]:
    """Returns the problems."""
    major, minor = card.capability
    print(f"{done.config.model} on {done.config.ranks} x {card.name}, {done.config.precision}, {done.ready.attention}")
    print(f"Lowered {done.compiled} functions, and built {done.kernels} kernels for sm_{major}{minor}")
    print_counts(done, card, by_kernel)
    problems = [f"{done.late} functions or kernels were built after the warm-up"] if done.late else []
    return problems + check_plan(done, card)


def check_plan(done: Performance, card: Card) -> list[str]:
    expected = forecast(done.spec, done.config, Hardware.of(card))
    plan, planned_ms = expected.placement, sum(expected.parts_ms.values())
    print(f"The planner's chunk: {planned_ms:.0f} ms")
    print(f"Streams: {done.ready.slots}. {plan.summary}")
    print(f"Peak memory: {done.peak / 1e9:.2f} GB. The plan: {plan.tensor_bytes / 1e9:.2f} GB")
    print(f"With its allowances, the plan takes {plan.needed_bytes / 1e9:.1f} of {card.free_bytes / 1e9:.1f} GB free")
    checks = {
        "Memory is beyond the plan": done.peak <= plan.tensor_bytes,
        "The plan's memory is more than 5% above what is used": plan.tensor_bytes <= 1.05 * done.peak,
        # Both use the same rates, so this checks the planner's counts and says nothing about speed.
        "The planner counts other work than ran": abs(planned_ms / chunk_ms(done.new_moves, card) - 1) <= 0.05,
    }
    return [problem for problem, holds in checks.items() if not holds]
