"""What torchrun starts on each machine: a keeper that runs one rank for each group that the front end forms.

The keeper stays up through faults, so torchrun never restarts anything, and it can kill a rank that has hung.
"""

import logging
import os
import time
from typing import NoReturn

import zmq
from zmq.utils.monitor import recv_monitor_message

from worldreel.engine.errors import InputError
from worldreel.engine.link.channel import dealer, tcp_endpoint
from worldreel.engine.link.messages import Failed
from worldreel.engine.link.process import SECRET_VARIABLE, describe_exit, end_rank, spawn_rank

log = logging.getLogger("worldreel.ranks")
RETRY_S = 1
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
ENDED = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | REFUSED


def keep_rank(address: str, secret: str | None) -> NoReturn:
    endpoint = tcp_endpoint(address, secret)
    if "RANK" not in os.environ:
        raise InputError("start this command with torchrun, which tells each process its rank")
    while True:
        serve_one_group(endpoint, str(secret), os.environ["RANK"])
        time.sleep(RETRY_S)


def serve_one_group(endpoint: str, secret: str, rank: str) -> None:
    with (
        dealer(f"{rank} keeper", secret) as socket,
        socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | ENDED) as events,
    ):
        socket.heartbeat_ivl, socket.heartbeat_timeout = 1000, 15000  # the front end's machine may vanish
        socket.connect(endpoint)
        event = recv_monitor_message(events)["event"] if events.poll(5000) else zmq.EVENT_CLOSED
        if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
            if event & REFUSED:
                log.warning("rank %s was refused by %s: do both have the same rank secret?", rank, endpoint)
            return
        process = spawn_rank(endpoint, {SECRET_VARIABLE: secret})
        try:
            while not events.poll(100):
                if (code := process.poll()) is not None:
                    socket.send_string(Failed(reason=describe_exit(code)).model_dump_json(), zmq.NOBLOCK)
                    events.poll(5000)
                    break
        except zmq.Again:
            pass  # the front end has gone already
        finally:
            end_rank(process)
