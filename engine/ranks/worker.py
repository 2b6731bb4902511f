"""A rank's command loop. All ranks get the same commands in the same order, so their collectives always match."""

import resource
from collections.abc import Callable
from typing import NoReturn

import psutil
import torch
import zmq
from torch import Tensor

from worldreel.engine.link.messages import COMMANDS, Close, Decoded, Done, Load, Open, Profile, Reply, Step
from worldreel.engine.ranks.startup import start_runtime


def memory_use(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        now, peak = torch.cuda.memory_reserved(device), torch.cuda.max_memory_reserved(device)
    else:
        now = psutil.Process().memory_info().rss
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return {"memory_bytes": now, "peak_memory_bytes": peak}


@torch.no_grad()
def serve(socket: zmq.Socket, tick: Callable[[], None]) -> NoReturn:
    def send(reply: Reply, pixels: Tensor | None = None) -> None:
        body = b"" if pixels is None else pixels.numpy().data
        socket.send_multipart([reply.model_dump_json().encode(), body], copy=False)

    while True:
        header, body = socket.recv_multipart()
        match command := COMMANDS.validate_json(header):
            case Load():
                runtime, ready = start_runtime(command, tick)
                send(ready)
            case Open(size=size):
                image = torch.frombuffer(bytearray(body), dtype=torch.float32) if body else None
                runtime.open(command, None if image is None else image.view(3, size.height, size.width))
            case Step():
                for reply, pixels in runtime.run_chunk(command):
                    if not isinstance(reply, Decoded):
                        send(reply.model_copy(update=memory_use(runtime.device)))
                    elif pixels is not None:
                        send(reply, pixels)
            case Close():
                runtime.close(command.slot)
            case Profile(write_to=None):
                profiler = torch.profiler.profile()
                profiler.start()
                send(Done())
            case Profile():
                profiler.stop()
                profiler.export_chrome_trace(f"{command.write_to}/rank{runtime.group.rank}.json")
                send(Done())
