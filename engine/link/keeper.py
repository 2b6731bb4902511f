"""What torchrun starts on each machine: a keeper that runs one rank for each group that the front end forms.

The keeper stays up through faults, so torchrun never restarts anything, and it can kill a rank that has hung.
"""

import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from typing import NoReturn

import psutil
import zmq
from zmq.utils.monitor import recv_monitor_message

from worldreel.engine.errors import InputError
from worldreel.engine.link.channel import dealer, tcp_endpoint
from worldreel.engine.link.messages import Failed
from worldreel.engine.link.process import SECRET_VARIABLE, describe_exit, end_rank, spawn_logged_rank

log = logging.getLogger("worldreel.ranks")
RETRY_S = 1
CONNECT_MS = 5000
REMIND_S = 30
REFUSED = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
ENDED = zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | REFUSED


def keep_rank(address: str, secret: str | None) -> NoReturn:
    endpoint = tcp_endpoint(address, secret)
    if "RANK" not in os.environ:
        raise InputError("start this command with torchrun, which tells each process its rank")
    rank, remind_at = os.environ["RANK"], 0.0
    while True:
        with _connection(endpoint, str(secret), rank) as (channel, events):
            event = recv_monitor_message(events)["event"] if events.poll(CONNECT_MS) else zmq.EVENT_CLOSED
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                log.info("rank %s joins the front end at %s", rank, address)
                variables = {SECRET_VARIABLE: str(secret)} | _gloo_interface(address.rpartition(":")[0])
                _run_rank(endpoint, variables, channel, events)
                remind_at = 0.0
            elif event & REFUSED:
                log.warning("rank %s was refused by %s: do both have the same rank secret?", rank, endpoint)
            elif time.monotonic() > remind_at:
                log.info("rank %s is waiting for the front end at %s", rank, address)
                remind_at = time.monotonic() + REMIND_S
        time.sleep(RETRY_S)


@contextmanager
def _connection(endpoint: str, secret: str, rank: str) -> Iterator[tuple[zmq.Socket, zmq.Socket]]:
    """One attempt's socket, and another that reports when it has connected or is lost."""
    with (
        dealer(f"{rank} keeper", secret) as channel,
        channel.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | ENDED) as events,
    ):
        channel.heartbeat_ivl, channel.heartbeat_timeout = 1000, 15000  # the front end's machine may vanish
        channel.connect(endpoint)
        try:
            yield channel, events
        finally:
            # Otherwise ZeroMQ's one I/O thread blocks for ever on its next report, which nobody would be reading.
            channel.disable_monitor()


def _run_rank(endpoint: str, variables: dict[str, str], channel: zmq.Socket, events: zmq.Socket) -> None:
    """Until the rank exits or the front end is lost."""
    process = spawn_logged_rank(endpoint, variables)
    try:
        while not events.poll(100):
            if (code := process.poll()) is not None:
                channel.send_string(Failed(reason=describe_exit(code)).model_dump_json(), zmq.NOBLOCK)
                events.poll(CONNECT_MS)
                break
    except zmq.Again:
        pass  # the front end has gone already
    finally:
        end_rank(process)


def _gloo_interface(front_end_host: str) -> dict[str, str]:
    """The interface that leads to the other machines. Gloo would take the host name's, which is often loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return {}
    for host in (os.environ.get("MASTER_ADDR", front_end_host), front_end_host):
        with suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # this only chooses a route, and sends nothing
                own = probe.getsockname()[0]
            for name, addresses in psutil.net_if_addrs().items():
                if not ip_address(own).is_loopback and own in [each.address for each in addresses]:
                    return {"GLOO_SOCKET_IFNAME": name}
    return {}
