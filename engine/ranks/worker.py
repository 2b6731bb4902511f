"""A rank's command loop. All ranks get the same commands in the same order, so their collectives always match.

It only hands work to the device. One thread waits for the results and sends them, and another runs the text encoder.
"""

import gc
import resource
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import psutil
import torch
import zmq
from torch import Tensor

from worldreel.engine.heap import give_back_freed_memory, reuse_freed_memory
from worldreel.engine.link import messages
from worldreel.engine.link.messages import COMMANDS, Done, Encoded, Failed, Reply
from worldreel.engine.ranks.progress import Progress
from worldreel.engine.ranks.runtime import Answer, Runtime
from worldreel.engine.ranks.startup import start_runtime
from worldreel.engine.shapes import Size


def thread_for(device: torch.device, name: str) -> ThreadPoolExecutor:
    """A new thread starts on card 0, where its first CUDA call would open a second context of most of a gigabyte."""
    if device.type == "cuda":
        return ThreadPoolExecutor(1, name, initializer=torch.cuda.set_device, initargs=(device,))
    return ThreadPoolExecutor(1, name)


class Outbox:
    def __init__(self, socket: zmq.Socket, device: torch.device) -> None:
        self._socket, self._thread = socket, thread_for(device, "outbox")

    def post(self, answers: Iterable[Answer]) -> None:
        for answer in answers:
            self._thread.submit(self._send, answer)

    def say(self, reply: Reply) -> None:
        self.post([lambda: (reply, b"")])

    def _send(self, answer: Answer) -> None:
        try:
            reply, body = answer()
        except Exception as error:
            reply, body = Failed.raised(error), b""
        self._socket.send_multipart([reply.model_dump_json().encode(), body], copy=False)


def with_memory(answer: Answer, device: torch.device) -> Answer:
    if device.type == "cuda":
        now, peak = torch.cuda.memory_reserved(device), torch.cuda.max_memory_reserved(device)
    else:
        now = psutil.Process().memory_info().rss
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return lambda: (answer()[0].model_copy(update={"memory_bytes": now, "peak_memory_bytes": peak}), b"")


def read_pictures(body: bytearray, size: Size, reference_side: int) -> tuple[Tensor | None, Tensor | None]:
    """The first image and the reference images that follow an `Open`, where there are any."""
    if not body:
        return None, None
    image = torch.frombuffer(body, dtype=torch.float32, count=3 * size.area).view(3, size.height, size.width)
    if len(body) == image.nbytes:
        return image, None
    references = torch.frombuffer(body, dtype=torch.uint8, offset=image.nbytes)
    return image, references.view(-1, reference_side, reference_side, 3)


def encode_text(runtime: Runtime, command: messages.Encode) -> tuple[Reply, memoryview]:
    return Encoded(ticket=command.ticket), runtime.prompts.encode(command.ids).numpy().data


@torch.no_grad()
def serve(commands: zmq.Socket, replies: zmq.Socket, progress: Progress) -> NoReturn:
    load = messages.Load.model_validate_json(commands.recv_multipart()[0])
    runtime, ready = start_runtime(load, progress.ran_layer)
    runtime.group.on_exchange = progress.took_step
    outbox, encoder = Outbox(replies, runtime.device), thread_for(runtime.device, "text")
    gc.collect()
    gc.freeze()  # a collection that walked all of torch would make a chunk late
    reuse_freed_memory()
    outbox.say(ready)
    while True:
        header, data = commands.recv_multipart()
        body = bytearray(data)
        match command := COMMANDS.validate_json(header):
            case messages.Open(size=size):
                runtime.open(command, *read_pictures(body, size, runtime.spec.reference_side))
            case messages.Copy():
                runtime.streams[command.slot].copy_from(runtime.streams[command.source])
            case messages.Park():
                runtime.parked[command.ticket] = runtime.streams[command.slot].park()
            case messages.Unpark():
                runtime.streams[command.slot].unpark(runtime.parked[command.ticket])
            case messages.Forget():
                del runtime.parked[command.ticket]
            case messages.Encode():
                encoder.submit(encode_text, runtime, command).add_done_callback(lambda job: outbox.post([job.result]))
            case messages.SetText():
                rows = torch.frombuffer(body, dtype=torch.float32).view(-1, runtime.spec.dit.text_dim)
                runtime.streams[command.slot].new_text = rows
            case messages.Denoise():
                outbox.post(runtime.denoise(command.slot, command.chunk, command.motions, command.seed, command.last))
            case messages.Recall():
                outbox.post(runtime.recall(command.slot, command.chunk, command.motions, body))
            case messages.Decode():
                outbox.post(runtime.decode(command.show, command.upscale))
            case messages.Commit():
                runtime.commit()
            case messages.Finish():
                outbox.post([with_memory(runtime.finish(), runtime.device)])
            case messages.Close():
                runtime.close(command.slot)
                if not runtime.streams and not runtime.parked:
                    give_back_freed_memory()
            case messages.Profile(write_to=None):
                profiler = torch.profiler.profile()
                profiler.start()
                outbox.say(Done())
            case messages.Profile():
                profiler.stop()
                profiler.export_chrome_trace(f"{command.write_to}/rank{runtime.group.rank}.json")
                outbox.say(Done())
        if not isinstance(command, messages.Encode):  # which only rank 0 gets
            progress.took_step()
