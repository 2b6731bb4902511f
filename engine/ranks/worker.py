"""A rank's command loop. All ranks get the same commands in the same order, so their collectives always match.

It only hands work to the device. One thread waits for the results and sends them, and another runs the text encoder.
"""

import gc
import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import psutil
import torch
import zmq

from worldreel.engine.heap import give_back_freed_memory, reuse_freed_memory
from worldreel.engine.link import messages
from worldreel.engine.link.messages import COMMANDS, Done, Encoded, Failed, Reply
from worldreel.engine.ranks.runtime import Answer, Runtime
from worldreel.engine.ranks.startup import start_runtime


class Outbox:
    def __init__(self, socket: zmq.Socket) -> None:
        self._socket, self._thread = socket, ThreadPoolExecutor(1, "outbox")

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


def encode_text(runtime: Runtime, command: messages.Encode) -> tuple[Reply, memoryview]:
    return Encoded(ticket=command.ticket), runtime.prompts.encode(command.ids).numpy().data


@torch.no_grad()
def serve(commands: zmq.Socket, replies: zmq.Socket, tick: Callable[[], None]) -> NoReturn:
    outbox, encoder = Outbox(replies), ThreadPoolExecutor(1, "text")
    while True:
        header, data = commands.recv_multipart()
        body = bytearray(data)
        match command := COMMANDS.validate_json(header):
            case messages.Load():
                runtime, ready = start_runtime(command, tick)
                gc.collect()
                gc.freeze()  # a collection that walked all of torch would make a chunk late
                reuse_freed_memory()
                outbox.say(ready)
            case messages.Open(size=size):
                image = torch.frombuffer(body, dtype=torch.float32).view(3, size.height, size.width) if body else None
                runtime.open(command, image)
            case messages.Copy():
                runtime.streams[command.slot].copy_from(runtime.streams[command.source])
            case messages.Encode():
                encoder.submit(encode_text, runtime, command).add_done_callback(lambda job: outbox.post([job.result]))
            case messages.SetText():
                rows = torch.frombuffer(body, dtype=torch.float32).view(-1, runtime.spec.dit.text_dim)
                runtime.streams[command.slot].new_text = rows
            case messages.Denoise():
                outbox.post(runtime.denoise(command.slot, command.chunk, command.motions))
            case messages.Recall():
                outbox.post(runtime.recall(command.slot, command.chunk, command.motions, body))
            case messages.Decode():
                outbox.post(runtime.decode(command.show))
            case messages.Commit():
                runtime.commit()
            case messages.Finish():
                outbox.post([with_memory(runtime.finish(), runtime.device)])
            case messages.Close():
                runtime.close(command.slot)
                if not runtime.streams:
                    give_back_freed_memory()
            case messages.Profile(write_to=None):
                profiler = torch.profiler.profile()
                profiler.start()
                outbox.say(Done())
            case messages.Profile():
                profiler.stop()
                profiler.export_chrome_trace(f"{command.write_to}/rank{runtime.group.rank}.json")
                outbox.say(Done())
