"""The stages of a chunk. Every rank runs them, for clips, live streams and restores alike.

No stage waits for the device. Each yields its answers, and it is calling an answer that waits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.graphs import Graphs
from worldreel.engine.device.group import Group
from worldreel.engine.device.timing import Stopwatch
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Decoded, Denoised, Done, Motion, Open, Reply, Work
from worldreel.engine.models.dit import Dit, from_patches, to_patches
from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.models.upscaler import Upscaler
from worldreel.engine.models.vae import Vae
from worldreel.engine.ranks.camera import CameraTable
from worldreel.engine.ranks.conditioning import Prompts
from worldreel.engine.ranks.forward import COMMIT, Action, Forward
from worldreel.engine.ranks.pictures import Pictures
from worldreel.engine.ranks.stream import Parked, StreamState
from worldreel.engine.ranks.upscaling import Upscaling
from worldreel.engine.shapes import NOISE_WORDS, Size

Answer = Callable[[], tuple[Reply, bytes | memoryview]]


@dataclass
class ChunkInProgress:
    """The chunk that the workspace holds, from its first stage until `finish`."""

    stream: StreamState
    watch: Stopwatch
    latents: Tensor  # the whole chunk's, [channels, F, h, w]
    clean: Tensor  # this rank's tokens of them
    stages: list[str] = field(default_factory=list)
    inputs: tuple = ()  # rope, slots and action, for `Forward`
    work: Work | None = None

    @property
    def key(self) -> tuple[Hashable, ...]:
        """What the DiT's graphs depend on. The sink is only in `slots`."""
        stream = self.stream
        visible = stream.preset.visible_frames(stream.chunk)
        return stream.slot, stream.size, replace(stream.preset, sink=0), visible, stream.starts_with_image


def _decoded(watch: Stopwatch, stages: list[str], pixels: Tensor, finite: Tensor) -> tuple[Reply, memoryview]:
    """One latent frame's answer. `stages` are its decode, and then its upscaling if it had any."""
    decode_ms, *upscale_ms = watch.read(*stages).values()
    return Decoded(ms=decode_ms, upscale_ms=sum(upscale_ms), finite=bool(finite)), pixels.numpy().data


class Runtime:
    current: ChunkInProgress

    def __init__(
        self,
        spec: ModelSpec,
        dit: Dit,
        vae: Vae,
        umt5: Umt5 | None,
        group: Group,
        kernels: Kernels,
        split_vae: bool = True,
        tick: Callable[[], None] = lambda: None,
        upscaler: Upscaler | None = None,
    ) -> None:
        self.spec, self.dit, self.group, self.kernels, self.device = spec, dit, group, kernels, vae.mean.device
        self.graphs = Graphs()
        self.workspace = Buffers(self.device)  # for the chunk in progress, whichever stream it belongs to
        self.slots: dict[int, Buffers] = defaultdict(lambda: Buffers(self.device))
        self.streams: dict[int, StreamState] = {}
        self.parked: dict[int, Parked] = {}  # by ticket
        self.prompts = Prompts(dit, umt5, kernels)
        self.camera = CameraTable(dit, self.workspace, self.graphs, kernels, spec.preset.chunk_frames)
        self.pictures = Pictures(vae, self.graphs, kernels, split_vae)
        self.forward = Forward(dit, spec.preset, group, kernels, tick)
        self.upscaling = Upscaling(upscaler, self.workspace, self.graphs, group) if upscaler else None
        for layer in (*vae.modules(), *(upscaler.body if upscaler else ())):
            layer.register_forward_pre_hook(lambda *_: tick())

    def open(self, opened: Open, image: Tensor | None, references: Tensor | None = None) -> None:
        buffers = self.slots[opened.slot]
        self.streams[opened.slot] = StreamState(opened, image, references, buffers, self.spec, self.group, self.kernels)

    def close(self, slot: int) -> None:
        del self.streams[slot]
        vars(self).pop("current", None)
        self.slots[slot].trim()
        self.workspace.trim()

    def denoise(
        self, slot: int, chunk: int, motions: list[Motion], seed: int | None = None, last: bool = False
    ) -> Iterator[Answer]:
        """Rank 0 answers with the chunk's state for the walk."""
        current = self._take(slot, chunk)
        stream = current.stream
        if seed is not None:
            stream.reseed(seed)
        with self._condition(motions, "denoise"):
            self.pictures.free_encoder(stream, last)
            noise = self.workspace.put("noise", stream.draws.noise)

            def with_image(x: Tensor) -> Tensor:
                return torch.cat([stream.first_frame, x[stream.share :]]) if stream.starts_with_image else x

            def denoise() -> None:
                x = with_image(noise[0])
                for i, level in enumerate(stream.preset.schedule):
                    x = x - level.sigma * self.forward(stream, x, i, *current.inputs)
                    if level.renoise is not None:
                        x = torch.lerp(x, noise[i + 1], level.renoise)
                    x = with_image(x)
                current.clean.copy_(x)
                everyone = self.group.gather(x.unflatten(0, (-1, stream.share))).transpose(0, 1).flatten(1, 2)
                current.latents.copy_(from_patches(everyone[:, : stream.grid.tokens], stream.grid.token_rows))

            self.graphs.run(("denoise", *current.key), denoise)
            words, latents = stream.draws.words, self._to_host(current.latents)
        if self.group.rank == 0:

            def answer() -> tuple[Reply, bytes]:
                times = current.watch.read("conditioning", "denoise")
                return Denoised(times=times, work=current.work), words.tobytes() + latents.numpy().tobytes()

            yield answer

    def recall(self, slot: int, chunk: int, motions: list[Motion] | None, state: bytearray) -> Iterator[Answer]:
        """In place of `denoise`, take up a chunk that a walk has kept. It needs `motions` only to be committed."""
        current = self._take(slot, chunk)
        stream, latents = current.stream, torch.frombuffer(state, dtype=torch.float32, offset=4 * NOISE_WORDS)
        stream.resume_noise(np.frombuffer(state, np.uint32, NOISE_WORDS))
        self.workspace.put("latents", latents.view(stream.latent_shape))
        if motions is not None:
            with self._condition(motions, "camera"):
                current.clean.copy_(stream.own(to_patches(current.latents)).flatten(0, 1))
        if self.group.rank == 0:
            times = {"conditioning": 0.0, "denoise": 0.0}
            yield lambda: (Denoised(times=times, work=None), b"")

    def decode(self, show: bool = True, upscale: int = 1) -> Iterator[Answer]:
        """With `show`, rank 0 answers with each latent frame's pixels as soon as they exist."""
        current = self.current
        stream, count = current.stream, current.stream.preset.chunk_frames
        latent = self.workspace.get("latent frame", (1, *stream.latent_shape[2:], stream.latent_shape[0]))
        frames = self.frames_buffer(stream.size)
        finite = self.workspace.get("finite", (1,), torch.bool)
        shown, upscaling = show and self.group.rank == 0, self.upscaling if show and upscale > 1 else None
        for index in range(count):
            stages = [f"decode {index}"]
            with current.watch.stage(stages[-1]):
                latent[0] = current.latents[:, index].movedim(0, -1)
                length = self.pictures.decode(stream, latent, stream.chunk == index == 0, frames, finite)
                if shown:
                    all_finite, pixels = self._to_host(finite), None if upscaling else self._to_host(frames[:length])
            if upscaling:
                stages.append(f"upscale {index}")
                with current.watch.stage(stages[-1]):
                    pixels = self._to_host(upscaling.enlarge(frames[:length], upscale))
            current.stages += stages
            if shown:
                assert pixels is not None
                yield partial(_decoded, current.watch, stages, pixels, all_finite)

    def frames_buffer(self, size: Size) -> Tensor:
        """Where a latent frame's pixels are left by the decoder, and found by the upscaler."""
        return self.workspace.get("frames", (4, size.height, size.width, 3), torch.uint8)

    def commit(self) -> None:
        """Store the chunk's keys and values in the ring."""
        current = self.current
        current.stages.append("cache_write")

        def commit() -> None:
            self.forward(current.stream, current.clean, COMMIT, *current.inputs)
            if references := current.stream.new_references:
                references.keep_first_keys()

        with current.watch.stage("cache_write"):
            self.graphs.run(("commit", *current.key), commit)

    def finish(self) -> Answer:
        """Every rank answers with its times."""
        current = self.current
        current.stream.go_to(current.stream.chunk + 1)
        if "denoise" in current.stages:  # the host prepares the next chunk while the device commits this one
            _ = current.stream.draws, current.stream.positions
        parked_bytes = current.stream.parked_bytes

        def answer() -> tuple[Reply, bytes]:
            times = dict.fromkeys(("conditioning", "denoise", "decode"), 0.0)
            for name, ms in current.watch.read(*current.stages).items():
                stage = name.split()[0]
                times[stage] = times.get(stage, 0.0) + ms
            return Done(times=times, parked_bytes=parked_bytes), b""

        return answer

    def _take(self, slot: int, chunk: int) -> ChunkInProgress:
        stream = self.streams[slot]
        stream.go_to(chunk)
        latents = self.workspace.get("latents", stream.latent_shape)
        clean = self.workspace.get("clean", (stream.preset.chunk_frames * stream.share, self.spec.dit.patch_values))
        self.current = ChunkInProgress(stream, Stopwatch(self.device), latents, clean)
        return self.current

    @contextmanager
    def _condition(self, motions: list[Motion], stage: str) -> Iterator[None]:
        """Prepare all that the DiT is told. The camera's layers are the DiT's, so they count towards `stage`."""
        current = self.current
        stream, new_prompt = current.stream, current.stream.new_text is not None
        current.stages += ["conditioning", stage]
        with current.watch.stage("conditioning"):
            self.prompts.apply(stream)
            encoded, views = self.pictures.encode_image(stream), self._embed_references(stream)
        with current.watch.stage(stage):
            rope, slots = (self.workspace.put(*item) for item in stream.positions._asdict().items())
            self._move_references(stream)
            action, frames = self._action(stream, motions)
            current.inputs, rows = (rope, slots, action), stream.text_kv.shape[-2]
            current.work = Work(
                camera_frames=frames,
                encoded_frames=encoded,
                encoded_references=views,
                text_rows=rows,
                new_prompt=new_prompt,
            )
            yield

    def _action(self, stream: StreamState, motions: list[Motion]) -> tuple[Action, int]:
        """The chunk's input as the DiT takes it, and for how many frames the camera's layers had to run."""
        if self.spec.dit.keys:
            numbers = [sum(int(held) << key for key, held in enumerate(flags)) for flags in motions]
            entries = self.dit.key_table[self.workspace.put("key sets", torch.tensor(numbers))].float()
            return self.workspace.put("key tokens", (stream.key_places @ entries).flatten(0, 1)), 0
        return self.camera.update(stream, motions) if self.spec.dit.camera else (None, 0)

    def _embed_references(self, stream: StreamState) -> int:
        """Returns how many pictures were encoded. Blank slots' tokens stay zero."""
        references = stream.new_references
        if references is None or references.images is None:
            return 0
        references.tokens.copy_(self.dit.embed_patches(self.pictures.encode_references(stream, references.images)))
        return len(references.images)

    def _move_references(self, stream: StreamState) -> None:
        if (references := stream.references) and stream.chunk > 0:
            turn = self.workspace.put("reference turn", references.turn_for(stream.window_start))
            self.graphs.run(
                ("references", stream.slot, stream.size, stream.preset.window), lambda: references.move(turn)
            )

    def _to_host(self, tensor: Tensor) -> Tensor:
        """Rank 0's copy, which is whole once the stage that asked for it has been read."""
        return tensor.to("cpu", non_blocking=True, copy=True) if self.group.rank == 0 else tensor
