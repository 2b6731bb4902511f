"""The one chunk loop. Every rank runs it, for clips and live streams alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from worldreel.engine.checkpoints.spec import ModelSpec
from worldreel.engine.device.buffers import Buffers
from worldreel.engine.device.graphs import Graphs
from worldreel.engine.device.group import Group
from worldreel.engine.device.timing import Stopwatch
from worldreel.engine.kernels import Kernels
from worldreel.engine.link.messages import Decoded, Done, Open, Step, Work
from worldreel.engine.models.dit import Dit
from worldreel.engine.models.text import PromptTokenizer
from worldreel.engine.models.umt5 import Umt5
from worldreel.engine.models.vae import Vae
from worldreel.engine.ranks.conditioning import CameraTable, Prompts
from worldreel.engine.ranks.forward import COMMIT, Forward
from worldreel.engine.ranks.pictures import Pictures
from worldreel.engine.ranks.stream import Stream


class Runtime:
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
        self.streams: dict[int, Stream] = {}
        self.prompts = Prompts(dit, PromptTokenizer(spec.tokenizer), umt5, kernels)
        self.camera = CameraTable(dit, self.workspace, self.graphs, kernels.dtype)
        self.pictures = Pictures(vae, self.graphs, kernels, split_vae)
        self.forward = Forward(dit, spec.preset, group, kernels, tick)
        for layer in vae.modules():
            layer.register_forward_pre_hook(lambda *_: tick())

    def open(self, opened: Open, image: Tensor | None) -> None:
        self.streams[opened.slot] = Stream(opened, image, self.slots[opened.slot], self.spec, self.group, self.kernels)

    def close(self, slot: int) -> None:
        del self.streams[slot]
        self.slots[slot].trim()
        self.workspace.trim()
        self.camera.holds = None  # its table may have been among what was trimmed

    def run_chunk(self, step: Step) -> Iterator[tuple[Decoded | Done, Tensor | None]]:
        """Yields the frames as soon as they exist (on rank 0), and then the times once the chunk is committed."""
        stream, preset, workspace = self.streams[step.slot], self.spec.preset, self.workspace
        watch = Stopwatch(self.device)
        key = stream.slot, stream.size, preset.visible_frames(stream.chunk)

        with watch.stage("conditioning"):
            if step.prompt is not None:
                self.prompts.apply(stream, step.prompt)
            encoded = self.pictures.extend_condition(stream)

        with watch.stage("denoise"):
            noise, rope, slots = (workspace.put(*item) for item in stream.inputs._asdict().items())
            camera, camera_frames = self.camera.update(stream, step.motions) if self.spec.dit.camera else (None, 0)
            clean = workspace.get("clean", noise.shape[1:])

            def denoise() -> None:
                x = noise[0]
                for i, sigma in enumerate(preset.sigmas):
                    x = x - sigma * self.forward(stream, x, i, rope, slots, camera)
                    if i < len(preset.renoise):
                        x = torch.lerp(x, noise[i + 1], preset.renoise[i])
                clean.copy_(x)

            self.graphs.run(("denoise", *key), denoise)

        with watch.stage("decode"):
            shape = 4 * preset.chunk_frames, stream.size.height, stream.size.width, 3
            frames, finite = workspace.get("frames", shape, torch.uint8), workspace.get("finite", (1,), torch.bool)
            count = self.pictures.decode(stream, clean, frames, finite)
            pixels = frames[:count].to("cpu", non_blocking=True, copy=True) if self.group.rank == 0 else None
            finite = finite.to("cpu", non_blocking=True, copy=True)

        def commit() -> None:
            with watch.stage("cache_write"):
                self.graphs.run(("commit", *key), lambda: self.forward(stream, clean, COMMIT, rope, slots, camera))

        # Frames first. A graph is queued in an instant and runs while they travel; anything else would delay them.
        queued = self.graphs.has(("commit", *key))
        if queued:
            commit()
        times = watch.read("conditioning", "denoise", "decode")
        work = Work(
            camera_frames=camera_frames,
            encoded_frames=encoded,
            text_rows=stream.text_kv.shape[-2],
            new_prompt=step.prompt is not None,
        )
        yield Decoded(frames=count, finite=bool(finite), times=times, work=work), pixels
        if not queued:
            commit()
        stream.advance()
        yield Done(times=times | watch.read("cache_write")), None
