"""A rank's entry point. It reports for duty before it imports torch, and exits with its parent."""

import fcntl
import os
import select
import signal
import sys
import threading
from contextlib import suppress

import zmq

from worldreel.engine.errors import InputError
from worldreel.engine.heap import lasting_objects
from worldreel.engine.link.channel import dealer
from worldreel.engine.link.messages import Failed, Hello
from worldreel.engine.link.process import SECRET_VARIABLE
from worldreel.engine.ranks.progress import Progress

PULSE_S = 0.5


def die_with_parent() -> None:
    """Have Linux kill us when standard input closes. `pulse` also watches it, but a hang may stop that thread too."""
    if sys.platform == "linux":
        with suppress(OSError):  # some sandboxes lack this
            fcntl.fcntl(sys.stdin, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(sys.stdin, fcntl.F_SETFL, os.O_ASYNC)


def pulse(socket: zmq.Socket, progress: Progress) -> None:
    while not select.select([sys.stdin], [], [], PULSE_S)[0]:
        with suppress(zmq.Again):  # nobody is listening just now
            socket.send_string(progress.pulse().model_dump_json(), zmq.NOBLOCK)
    os._exit(1)


def main() -> None:
    die_with_parent()
    endpoint, rank = sys.argv[1], os.environ["RANK"]
    secret = os.environ[SECRET_VARIABLE] if endpoint.startswith("tcp:") else None
    commands, pulses, progress = dealer(rank, secret), dealer(f"{rank} pulse", secret), Progress()
    replies = dealer(f"{rank} replies", secret)
    for socket in (commands, pulses, replies):
        socket.connect(endpoint)
    heart = threading.Thread(target=pulse, args=(pulses, progress), daemon=True)
    heart.start()
    commands.send_string(Hello(ranks=int(os.environ["WORLD_SIZE"])).model_dump_json())
    try:
        with lasting_objects():
            from worldreel.engine.ranks.worker import serve

        serve(commands, replies, progress)
    except InputError as error:
        failure = Failed(reason=error.reason, field=error.field, bad_option=True)
    except Exception as error:
        failure = Failed.raised(error)
    commands.send_string(failure.model_dump_json())
    heart.join()  # exiting now would make the other ranks fail too, and hide which one came first
