"""ZeroMQ sockets between the front end and its ranks.

Local ranks use a Unix socket in a private folder. Over TCP, CURVE encrypts the channel, and each side proves that it
knows the shared secret from which both key pairs come.
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from worldreel.engine.errors import InputError

MIN_SECRET_LENGTH = 16
FOLDER_PREFIX = "worldreel-ranks-"
LONGEST_TMPDIR = 64  # a Unix socket's whole path may have only about 100 bytes


class PrivateFolder:
    """For local ranks' socket and store. It is locked while in use, so one that a killed process left can be told."""

    def __init__(self) -> None:
        parent = Path(tempfile.gettempdir())
        if len(os.fsencode(parent)) > LONGEST_TMPDIR:
            parent = Path("/tmp")
        for socket in parent.glob(f"{FOLDER_PREFIX}*/channel"):  # a socket is made after its folder is locked
            with suppress(OSError):
                os.close(_lock(socket.parent))
                shutil.rmtree(socket.parent)
        self.path = Path(tempfile.mkdtemp(prefix=FOLDER_PREFIX, dir=parent))
        self.endpoint, self._lock = f"ipc://{self.path}/channel", _lock(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _lock(folder: Path) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def tcp_endpoint(address: str, secret: str | None) -> str:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"expected HOST:PORT, not {address!r}", "rank_address")
    if secret is None or len(secret) < MIN_SECRET_LENGTH:
        raise InputError(f"ranks on other machines need one of {MIN_SECRET_LENGTH} characters or more", "rank_secret")
    return f"tcp://{address}"


def _keys(secret: str, role: str) -> tuple[bytes, bytes]:
    private = z85.encode(hashlib.sha256(f"worldreel {role} {secret}".encode()).digest())
    return zmq.curve_public(private), private


@dataclass
class _OnlyKey:
    public: bytes

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self.public


class Listener:
    """The front end's socket. Each message starts with its sender's name."""

    def __init__(self, endpoint: str, secret: str | None) -> None:
        self._context = zmq.Context()
        self._guard: ThreadAuthenticator | None = None
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.router_handover = 1  # a rank that comes back after a cut replaces its dead connection
        if secret is not None:
            self._guard = ThreadAuthenticator(self._context)
            self._guard.start()
            self._guard.configure_curve_callback(credentials_provider=_OnlyKey(_keys(secret, "rank")[0]))
            self.socket.curve_publickey, self.socket.curve_secretkey = _keys(secret, "front end")
            self.socket.curve_server = True
        try:
            self.socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise InputError(f"cannot listen at {endpoint}: {error}", "rank_address") from error

    def close(self) -> None:
        self.socket.close(linger=0)
        if self._guard is not None:
            self._guard.stop()
        self._context.term()


def dealer(name: str, secret: str | None) -> zmq.Socket:
    """A socket for a rank's side, not yet connected. It never reconnects: a later listener is a later group."""
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
    socket.identity, socket.linger, socket.reconnect_ivl = name.encode(), 0, -1
    if secret is not None:
        socket.curve_publickey, socket.curve_secretkey = _keys(secret, "rank")
        socket.curve_serverkey = _keys(secret, "front end")[0]
    return socket
