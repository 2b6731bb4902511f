"""The stages that make the demo model, in order."""

from pathlib import Path

import torch
from torch import Tensor

from training import prompts, streams, vae
from training.dit import StreamingDit
from training.export import export, read_model
from training.loop import Stage, train

VAE = Stage("vae", steps=12000, rate=4e-3, cooldown=0.6, batch=vae.BATCH)
MOTION = Stage("motion", steps=6000, rate=2.5e-3, cooldown=0.0, batch=streams.BATCH, accumulate=2)
ROLLOUT = Stage("rollout", steps=8500, rate=2.5e-3, cooldown=1.0, batch=streams.BATCH, accumulate=2)


def train_dit(
    stage: Stage,
    model: StreamingDit,
    autoencoder: vae.FlatVAE,
    run: Path,
    device: torch.device,
    compiled: bool,
    *,
    window_every: int,
    own_share: float,
) -> None:
    """One step in `window_every` attends to the whole window. `own_share` is how often streams keep their chunks."""
    state = {"batches": torch.tensor(0)}
    encode, bank = torch.no_grad()(autoencoder.encoder), prompts.prompt_bank()
    pools = [streams.Streams(state, encode, bank, windowed, own_share) for windowed in (False, True)]

    def pool() -> streams.Streams:
        return pools[int(state["batches"]) % window_every == 0]

    def batch() -> tuple[Tensor, ...]:
        state["batches"] += 1
        return pool().batch()

    def feedback(outputs: dict[str, Tensor]) -> None:
        pool().feedback(outputs)

    train(stage, model, batch, run, device=device, compiled=compiled, feedback=feedback, data_state=state)


def first_stages(
    run: Path, seed: int, length: float, device: torch.device, compiled: bool
) -> tuple[StreamingDit, vae.FlatVAE]:
    torch.manual_seed(seed)
    autoencoder = vae.FlatVAE().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    train(VAE.scaled(length), autoencoder, vae.batch, run, device=device, compiled=compiled)
    torch.manual_seed(seed + 1)
    model = StreamingDit()
    train_dit(MOTION.scaled(length), model, autoencoder, run, device, compiled, window_every=6, own_share=0.3)
    return model, autoencoder


def make_model(run: Path, seed: int, length: float, compiled: bool, start_from: Path | None = None) -> Path:
    """Run whatever is left of each stage, and return the model's folder. `start_from` replaces all but the last."""
    run.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, autoencoder = read_model(start_from) if start_from else first_stages(run, seed, length, device, compiled)
    torch.manual_seed(seed + 2)
    train_dit(ROLLOUT.scaled(length), model, autoencoder, run, device, compiled, window_every=4, own_share=0.6)
    export(model.finished(), autoencoder, run / "model")
    return run / "model"
