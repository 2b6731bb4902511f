"""Watchers of a live stream, shared by tests and benchmarks."""

import io
import re
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import av
import numpy as np

from tests.harness import Viewer


@contextmanager
def watcher(server, session_id, format="raw", **options):
    """A WebSocket that has sent `session.watch`."""
    with server.connect(**options) as connection:
        viewer = Viewer(connection)
        viewer.send("session.watch", session_id=session_id, format=format)
        yield viewer


def step(player, keys="w"):
    """The next chunk's frames, for a player in lockstep."""
    player.send("session.step", actions=[list(keys)] * 3)
    return player.pixels([player.chunk()])


@contextmanager
def going_on(server, start, **fields):
    """A player in lockstep that goes on from the stream of this `video.start`, as Back and Continue do."""
    fields = {"walk": start["session_id"], "replaces": start["resume_token"], "resumable": True} | fields
    with server.connect() as connection:
        player = Viewer(connection)
        player.send("session.start", format="raw", lockstep=True, **fields)
        yield player


def pictures(viewer):
    """Each frame that a `raw` watcher gets, with its number in the player's stream."""
    while True:
        message = viewer.chunk()
        yield from zip(message["frame_numbers"], viewer.pixels([message]), strict=True)


def until_count(viewer, count):
    while viewer.until("session.watchers")["count"] != count:
        pass


def until_picture(viewer, wanted):
    for _, picture in pictures(viewer):
        if np.array_equal(picture, wanted):
            return


def raw_get(server, path, receive_bytes=None):
    """A socket that has asked for `path`, and reads only when its caller does."""
    address, connection = urlsplit(server.url), socket.socket()
    if receive_bytes:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
    connection.connect((address.hostname, address.port))
    headers = "".join(f"{name}: {value}\r\n" for name, value in server.headers.items())
    connection.sendall(f"GET {path} HTTP/1.1\r\nHost: {address.netloc}\r\n{headers}\r\n".encode())
    return connection


def decode(mp4):
    """The frames' times, and their pixels."""
    with av.open(io.BytesIO(mp4)) as file:
        frames = list(file.decode(video=0))
    return [frame.time for frame in frames], np.stack([frame.to_ndarray(format="rgb24") for frame in frames])


def jpegs(multipart):
    parts = re.finditer(rb"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: (\d+)\r\n\r\n", multipart)
    return [multipart[part.end() : part.end() + int(part[1])] for part in parts]


def difference(picture, other):
    return np.abs(np.asarray(picture, float) - other).mean()
