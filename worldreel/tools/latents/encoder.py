"""Batches through the VAE. On a GPU, uploads and downloads have their own streams and the host stays a batch ahead."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from worldreel.tools.latents.autoencoder import Autoencoder
from worldreel.tools.latents.loader import Batch


class Mark:
    """A moment: when a CUDA stream gets this far or, without one, now."""

    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        self.time = time.perf_counter()
        self.event = stream.record_event(torch.cuda.Event(enable_timing=True)) if stream is not None else None

    def hold(self, stream: torch.cuda.Stream | None, *tensors: torch.Tensor | None) -> None:
        """Hand `tensors` to `stream`: it waits for this mark, and their memory is not reused under it."""
        if stream is not None and self.event is not None:
            stream.wait_event(self.event)
            for tensor in tensors:
                if tensor is not None:
                    tensor.record_stream(stream)

    def since(self, earlier: "Mark") -> float:
        """Seconds between two marks. Waits for this one."""
        if self.event is None or earlier.event is None:
            return self.time - earlier.time
        self.event.synchronize()
        return earlier.event.elapsed_time(self.event) / 1000


@dataclass
class _Flight:
    batch: Batch
    latents: torch.Tensor | None = None
    marks: tuple[Mark, ...] = ()  # the start and end of the upload, of the encode, and of the download


class Encoder:
    def __init__(self, vae: Autoencoder, flip: bool, statistics: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        self.vae, self.flip, self.statistics = vae, flip, statistics
        cuda = vae.device.type == "cuda"
        self._compute = torch.cuda.current_stream(vae.device) if cuda else None
        self._upload = torch.cuda.Stream(vae.device) if cuda else None
        self._download = torch.cuda.Stream(vae.device) if cuda else None
        self.transfer_seconds = self.encode_seconds = 0.0
        self._steady_seconds = self._steady_busy = 0.0
        self._last_end: Mark | None = None

    @property
    def busy(self) -> float | None:
        """The share of the time spent encoding, from the end of the first batch to the end of the last."""
        return self._steady_busy / self._steady_seconds if self._steady_seconds else None

    def run(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, torch.Tensor | None]]:
        """Each batch with its BF16 latents on the host: (views, B, *latent shape)."""
        previous = None
        for batch in batches:
            flight = self._launch(batch)
            if previous is not None:
                yield self._land(previous)
            previous = flight
        if previous is not None:
            yield self._land(previous)

    def _launch(self, batch: Batch) -> _Flight:
        if batch.pixels is None:
            return _Flight(batch)
        with torch.cuda.stream(self._upload):
            upload_start = Mark(self._upload)
            pixels = batch.pixels.to(self.vae.device, non_blocking=True)
            noise = None if batch.noise is None else batch.noise.to(self.vae.device, non_blocking=True)
            upload_end = Mark(self._upload)

        upload_end.hold(self._compute, pixels, noise)
        encode_start = Mark(self._compute)
        latents = self._encode(pixels, noise)
        encode_end = Mark(self._compute)

        encode_end.hold(self._download, latents)
        with torch.cuda.stream(self._download):
            download_start = Mark(self._download)
            host = latents.to("cpu", non_blocking=True)  # into pinned memory; valid once download_end has passed
            download_end = Mark(self._download)
        return _Flight(batch, host, (upload_start, upload_end, encode_start, encode_end, download_start, download_end))

    def _encode(self, pixels: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
        views = [pixels, pixels.flip(3)] if self.flip else [pixels]
        latents = torch.stack([self.vae.encode(x, None if noise is None else noise[i]) for i, x in enumerate(views)])
        if self.statistics is not None:
            mean, std = self.statistics
            latents = (latents - mean) / std
        return latents.bfloat16()

    def _land(self, flight: _Flight) -> tuple[Batch, torch.Tensor | None]:
        if flight.marks:
            upload_start, upload_end, encode_start, encode_end, download_start, download_end = flight.marks
            self.transfer_seconds += download_end.since(download_start) + upload_end.since(upload_start)
            seconds = encode_end.since(encode_start)
            self.encode_seconds += seconds
            if self._last_end is not None:
                self._steady_busy += seconds
                self._steady_seconds += encode_end.since(self._last_end)
            self._last_end = encode_end
        return flight.batch, flight.latents
