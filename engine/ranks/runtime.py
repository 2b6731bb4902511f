"""The stages of a chunk. Every rank runs them, for clips, live streams and restores alike.

No stage waits for the device. Each yields its answers, and it is calling an answer that waits.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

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
from worldreel.engine.models.vae import Vae
from worldreel.engine.ranks.camera import CameraTable
from worldreel.engine.ranks.conditioning import Prompts
from worldreel.engine.ranks.forward import COMMIT, Forward
from worldreel.engine.ranks.pictures import Pictures
from worldreel.engine.ranks.stream import StreamState
from worldreel.engine.shapes import NOISE_WORDS, PATCH_VALUES

Answer = Callable[[], tuple[Reply, bytes | memoryview]]


@dataclass
class InHand:
    """The chunk that the workspace holds, from its first stage until `finish`."""

    stream: StreamState
    watch: Stopwatch
    latents: Tensor  # the whole chunk's, [16, F, h, w]
    clean: Tensor  # this rank's tokens of them
    stages: list[str] = field(default_factory=list)
    inputs: tuple = ()  # rope, slots and camera, for `Forward`
    work: Work | None = None

    @property
    def key(self) -> tuple[Hashable, ...]:
        """What the DiT's graphs depend on. The sink is only in `slots`."""
        stream = self.stream
        return stream.slot, stream.size, replace(stream.preset, sink=0), stream.preset.visible_frames(stream.chunk)


class Runtime:
    hand: InHand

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
    ) -> None:
        self.spec, self.group, self.kernels, self.device = spec, group, kernels, vae.mean.device
        self.graphs = Graphs()
        self.workspace = Buffers(self.device)  # for the chunk in hand, whichever stream it belongs to
        self.slots: dict[int, Buffers] = defaultdict(lambda: Buffers(self.device))
        self.streams: dict[int, StreamState] = {}
        self.prompts = Prompts(dit, umt5, kernels)
        self.camera = CameraTable(dit, self.workspace, self.graphs, kernels, spec.preset.chunk_frames)
        self.pictures = Pictures(vae, self.graphs, kernels, split_vae)
        self.forward = Forward(dit, spec.preset, group, kernels, tick)
        for layer in vae.modules():
            layer.register_forward_pre_hook(lambda *_: tick())

    def open(self, opened: Open, image: Tensor | None) -> None:
        buffers = self.slots[opened.slot]
        self.streams[opened.slot] = StreamState(opened, image, buffers, self.spec, self.group, self.kernels)

    def close(self, slot: int) -> None:
        del self.streams[slot]
        vars(self).pop("hand", None)
        self.slots[slot].trim()
        self.workspace.trim()

    def denoise(self, slot: int, chunk: int, motions: list[Motion]) -> Iterator[Answer]:
        """Rank 0 answers with the chunk's state for the walk."""
        hand = self._take(slot, chunk)
        stream = hand.stream
        with self._condition(motions, "denoise"):
            noise = self.workspace.put("noise", stream.draws.noise)

            def denoise() -> None:
                x = noise[0]
                for i, level in enumerate(stream.preset.schedule):
                    x = x - level.sigma * self.forward(stream, x, i, *hand.inputs)
                    if level.renoise is not None:
                        x = torch.lerp(x, noise[i + 1], level.renoise)
                hand.clean.copy_(x)
                everyone = self.group.gather(x.unflatten(0, (-1, stream.share))).transpose(0, 1).flatten(1, 2)
                hand.latents.copy_(from_patches(everyone[:, : stream.size.tokens], stream.size.height // 16))

            self.graphs.run(("denoise", *hand.key), denoise)
            words, latents = stream.draws.words, self._to_host(hand.latents)
        if self.group.rank == 0:

            def answer() -> tuple[Reply, bytes]:
                times = hand.watch.read("conditioning", "denoise")
                return Denoised(times=times, work=hand.work), words.tobytes() + latents.numpy().tobytes()

            yield answer

    def recall(self, slot: int, chunk: int, motions: list[Motion] | None, state: bytearray) -> Iterator[Answer]:
        """In place of `denoise`, take up a chunk that a walk has kept. It needs `motions` only to be committed."""
        hand = self._take(slot, chunk)
        stream, latents = hand.stream, torch.frombuffer(state, dtype=torch.float32, offset=4 * NOISE_WORDS)
        stream.resume_noise(np.frombuffer(state, np.uint32, NOISE_WORDS))
        self.workspace.put("latents", latents.view(stream.latent_shape))
        if motions is not None:
            with self._condition(motions, "camera"):
                hand.clean.copy_(stream.own(to_patches(hand.latents)).flatten(0, 1))
        if self.group.rank == 0:
            times = {"conditioning": 0.0, "denoise": 0.0}
            yield lambda: (Denoised(times=times, work=None), b"")

    def decode(self, show: bool = True) -> Iterator[Answer]:
        """With `show`, rank 0 answers with each latent frame's pixels as soon as they exist."""
        hand = self.hand
        stream, count = hand.stream, hand.stream.preset.chunk_frames
        latent = self.workspace.get("latent frame", (1, *stream.latent_shape[2:], stream.latent_shape[0]))
        frames = self.workspace.get("frames", (4, stream.size.height, stream.size.width, 3), torch.uint8)
        finite = self.workspace.get("finite", (1,), torch.bool)
        shown = show and self.group.rank == 0
        for index in range(count):
            hand.stages.append(name := f"decode {index}")
            with hand.watch.stage(name):
                latent[0] = hand.latents[:, index].movedim(0, -1)
                length = self.pictures.decode(stream, latent, stream.chunk == index == 0, frames, finite)
                copies = (self._to_host(frames[:length]), self._to_host(finite)) if shown else ()

            def answer(name: str = name, copies: tuple[Tensor, ...] = copies) -> tuple[Reply, memoryview]:
                ms = hand.watch.read(name)[name]
                return Decoded(ms=ms, finite=bool(copies[1])), copies[0].numpy().data

            if shown:
                yield answer

    def commit(self) -> None:
        """Store the chunk's keys and values in the ring."""
        hand = self.hand
        hand.stages.append("cache_write")
        with hand.watch.stage("cache_write"):
            self.graphs.run(("commit", *hand.key), lambda: self.forward(hand.stream, hand.clean, COMMIT, *hand.inputs))

    def finish(self) -> Answer:
        """Every rank answers with its times."""
        hand = self.hand
        hand.stream.go_to(hand.stream.chunk + 1)
        if "denoise" in hand.stages:  # the host prepares the next chunk while the device commits this one
            _ = hand.stream.draws, hand.stream.positions

        def answer() -> tuple[Reply, bytes]:
            times = dict.fromkeys(("conditioning", "denoise", "decode"), 0.0)
            for name, ms in hand.watch.read(*hand.stages).items():
                stage = name.split()[0]
                times[stage] = times.get(stage, 0.0) + ms
            return Done(times=times), b""

        return answer

    def _take(self, slot: int, chunk: int) -> InHand:
        stream = self.streams[slot]
        stream.go_to(chunk)
        latents = self.workspace.get("latents", stream.latent_shape)
        clean = self.workspace.get("clean", (stream.preset.chunk_frames * stream.share, PATCH_VALUES))
        self.hand = InHand(stream, Stopwatch(self.device), latents, clean)
        return self.hand

    @contextmanager
    def _condition(self, motions: list[Motion], stage: str) -> Iterator[None]:
        """Prepare all that the DiT is told. The camera's layers are the DiT's, so they count towards `stage`."""
        hand = self.hand
        stream, new_prompt = hand.stream, hand.stream.new_text is not None
        hand.stages += ["conditioning", stage]
        with hand.watch.stage("conditioning"):
            self.prompts.apply(stream)
            encoded = self.pictures.extend_condition(stream)
        with hand.watch.stage(stage):
            rope, slots = (self.workspace.put(*item) for item in stream.positions._asdict().items())
            camera, frames = self.camera.update(stream, motions) if self.spec.dit.camera else (None, 0)
            hand.inputs, rows = (rope, slots, camera), stream.text_kv.shape[-2]
            hand.work = Work(camera_frames=frames, encoded_frames=encoded, text_rows=rows, new_prompt=new_prompt)
            yield

    def _to_host(self, tensor: Tensor) -> Tensor:
        """Rank 0's copy, which is whole once the stage that asked for it has been read."""
        return tensor.to("cpu", non_blocking=True, copy=True) if self.group.rank == 0 else tensor
