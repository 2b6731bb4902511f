"""Whether a model fits a card and keeps up there, and if not, the command that comes closest. All is projected."""

import itertools
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.checkpoints.locate import SHORT_NAMES
from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.checkpoints.tiny_decoder import OWN, find_tiny_decoder, has_wan_latents
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.ledger.cost import slowed
from worldreel.engine.ledger.memory import FP8_CAPABILITY, Placement, place
from worldreel.engine.ledger.peaks import Card
from worldreel.engine.ledger.projection import project_chunk
from worldreel.engine.shapes import DIT_SHAPES, Size

REAL_TIME_FPS = 16
MOST_CARDS = 8  # in one machine
BUSY_BYTES = 2_000_000_000  # more than NCCL and a desktop take
LARGE, SMALL = SHORT_NAMES["lingbot-14b"], "lingbot-1.3b"
# The published models, and the random ones that have their shapes.
STAND_INS = {name: f"random:{short}" for short, hub_id in SHORT_NAMES.items() for name in (short, hub_id)}
STAND_INS[LARGE.removesuffix("-diffusers")] = STAND_INS[LARGE]
SMALLER = (Size(832, 480), 40), (Size(640, 368), 50), (Size(512, 288), 110)  # each with its weight as a concession


class Hardware(NamedTuple):
    capability: tuple[int, int]
    free: int  # bytes for each rank
    card: Card | None  # None: its speed is unknown

    @classmethod
    def of(cls, card: Card) -> "Hardware":
        return cls(card.capability, card.free_bytes, card)


@dataclass(frozen=True)
class Forecast:
    config: EngineConfig
    placement: Placement
    parts_ms: dict[str, float]  # the best case; empty if the card's speed is unknown
    slowest_ms: float | None = None  # the whole chunk, at the other end of the range
    fps: float | None = None  # of one stream that has the cards to itself, at best
    slowest_fps: float | None = None

    @property
    def real_time(self) -> bool:
        return self.placement.fits and (self.fps or 0) >= REAL_TIME_FPS


class Concession(NamedTuple):
    options: dict[str, Any]
    loss: str
    weight: int  # our ranking of how much it costs the viewer; it was not measured


class Suggestion(NamedTuple):
    aim: str
    command: str
    gives_up: list[str]
    streams: int
    projected_fps: float | None
    slowest_fps: float | None

    def __str__(self) -> str:
        speed = f", a projected {self.slowest_fps:.1f} to {self.projected_fps:.1f} fps" if self.projected_fps else ""
        loss = f"It gives up {'; '.join(self.gives_up)}." if self.gives_up else "It gives up nothing."
        return (
            f"{self.aim} (room for {self.streams} stream{'s' * (self.streams > 1)}{speed}):\n  {self.command}\n  {loss}"
        )


def planned_model(config: EngineConfig) -> ModelSpec:
    """The published models' shapes are known without the network."""
    name = STAND_INS.get(config.model)
    shapes = config if name is None else config.model_copy(update={"model": name, "base_model": None})
    return replace(find_model(shapes, weights=False), name=config.model)


def amended(spec: ModelSpec, config: EngineConfig) -> ModelSpec:
    """The same model under other options, without reading it again."""
    tiny = spec.tiny_decoder or find_tiny_decoder(
        config.decoder, config.decoder_latents, spec.vae, spec.own_tiny_decoder, weights=False
    )
    return replace(spec, preset=config.over(spec.preset), tiny_decoder=tiny)


def forecast(spec: ModelSpec, config: EngineConfig, hardware: Hardware) -> Forecast:
    placement = place(spec, config, hardware.capability, hardware.free)
    if hardware.card is None:
        return Forecast(config, placement, {})
    parts = project_chunk(spec, config, config.largest, hardware.card)
    # At the slow end no exchange hides behind a matmul, and SageAttention gains nothing.
    no_gains = config.model_copy(update={"overlap": False, "attention": "auto"})
    slowest_ms = sum(project_chunk(spec, no_gains, config.largest, slowed(hardware.card)).values())
    fps, slowest_fps = (1000 * 4 * spec.preset.chunk_frames / ms for ms in (sum(parts.values()), slowest_ms))
    return Forecast(config, placement, parts, slowest_ms, fps, slowest_fps)


def concessions(spec: ModelSpec, config: EngineConfig, hardware: Hardware) -> list[list[Concession]]:
    """What there is still to give up. Those in one list are degrees of the same thing."""
    preset, kinds = spec.preset, []
    if (config.max_streams or 1) > 1:
        fitting = max(1, place(spec, config, hardware.capability, hardware.free).most_slots)
        kinds.append([Concession({"max_streams": fitting}, f"all but {fitting} of the streams", 5)])
    if config.text_encoder == "device":
        kinds.append([Concession({"text_encoder": "host"}, "quick changes of prompt", 1)])
    if config.precision == "exact":
        types = "FP8 matmuls and a BF16 decoder" if hardware.capability >= FP8_CAPABILITY else "a BF16 decoder"
        kinds.append([Concession({"precision": "fast"}, f"exact arithmetic, for {types}", 10)])
    if spec.tiny_decoder is None and has_wan_latents(spec.vae):
        kinds.append([Concession({"decoder": OWN}, "fine detail, for a tiny decoder", 20)])
    if preset.sink + preset.chunk_frames <= 12 < preset.window:
        kinds.append([Concession({"window": 12}, f"{preset.window - 12} of the {preset.window} frames remembered", 25)])
    fewer = [count for count in (3, 2) if count < preset.steps]
    kinds.append([Concession({"steps": n}, f"{preset.steps - n} of {preset.steps} steps", 150 - 40 * n) for n in fewer])
    sizes = [(spec.rounded_size(size), weight) for size, weight in SMALLER]
    smaller = [(size, weight) for size, weight in sizes if size.area < config.largest.area and not spec.native_size]
    kinds.append([Concession({"max_size": str(size)}, f"sizes above {size}", weight) for size, weight in smaller])
    if spec.dit == DIT_SHAPES["14b"]:
        model = SMALL if spec.files or config.model in STAND_INS else "random:1.3b"
        kinds.append([Concession({"model": model, "base_model": None}, "the 14B model, for the 1.3B", 90)])
    return kinds


def alternatives(spec: ModelSpec, config: EngineConfig, hardware: Hardware) -> Iterator[tuple[Forecast, list[str]]]:
    """Every mix of concessions that fits, the mildest first."""
    kinds = [[None, *kind] for kind in concessions(spec, config, hardware)]
    mixes = [[each for each in mix if each] for mix in itertools.product(*kinds)]
    for mix in sorted(mixes, key=lambda mix: sum(each.weight for each in mix)):
        changed = config.model_copy(update={name: value for each in mix for name, value in each.options.items()})
        try:
            changed_spec = amended(spec, changed) if changed.model == config.model else planned_model(changed)
        except InputError:  # the smaller model's heads do not divide among these ranks
            continue
        if (expected := forecast(changed_spec, changed, hardware)).placement.fits:
            yield expected, [each.loss for each in mix]


def suggest(spec: ModelSpec, config: EngineConfig, hardware: Hardware) -> list[Suggestion]:
    """Nothing, if the options fit and keep up as they are."""
    asked = forecast(spec, config, hardware)
    if asked.real_time:
        return []
    found: dict[str, tuple[Forecast, list[str]]] = {}
    for expected, losses in alternatives(spec, config, hardware):
        found.setdefault("To fit", (expected, losses))
        if expected.real_time:
            found.pop("Closest to real time", None)
            found["For real time"] = expected, losses
        if expected.real_time or expected.fps is None:
            break
        if expected.fps > 1.05 * (found.get("Closest to real time", found["To fit"])[0].fps or 0):
            found["Closest to real time"] = expected, losses
    if asked.placement.fits or ("For real time" in found and found["To fit"][0].real_time):
        found.pop("To fit")

    counts = [count for count in range(config.ranks + 1, MOST_CARDS + 1) if spec.dit.heads % count == 0]
    larger = [forecast(spec, config.model_copy(update={"ranks": count}), hardware) for count in counts]
    helpful = [each for each in larger if each.real_time]
    helpful += [each for each in larger if each.placement.fits and not asked.placement.fits]
    if helpful and ":" not in config.device:
        found[f"With {helpful[0].config.ranks} cards"] = helpful[0], []
    return [
        Suggestion(aim, serve_command(each.config), losses, each.placement.slots, each.fps, each.slowest_fps)
        for aim, (each, losses) in found.items()
    ]


def serve_command(config: EngineConfig) -> str:
    words = ["worldreel", "serve", "--model", config.model]
    for name, value in config.model_dump(exclude_defaults=True, exclude={"model", "data_dir"}).items():
        flag = name.replace("_", "-")
        words += [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return shlex.join(words)


def memory_line(config: EngineConfig, placement: Placement, free: int) -> str:
    streams = f"{placement.slots} stream{'s' * (placement.slots > 1)} at {config.max_size}"
    return f"{streams} would take {placement.needed_bytes / 1e9:.1f} GB on each card, and {free / 1e9:.1f} GB is free."


def advice(spec: ModelSpec, config: EngineConfig, hardware: Hardware) -> str:
    """What the planner, `doctor` and a start that does not fit all say."""
    lines = [str(suggestion) for suggestion in suggest(spec, config, hardware)]
    if hardware.card and ":" not in config.device and (held := hardware.card.free_bytes - hardware.free) > BUSY_BYTES:
        lines.insert(0, f"Something else holds about {held / 1e9:.0f} GB of a card: nvidia-smi says what.")
    return "\n".join(lines)
