"""Small requests, and the checks that follow every fault."""

import os
import socket
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import psutil

from tests.harness import Viewer, wait_for

SIZE = "32x32"
NEVER_ENDS = 14_400  # frames: minutes of work, so such a clip is still running whenever a test looks


def with_startup_code(folder, code):
    """A prefix for a server's command, by which each of its processes first runs this code."""
    (folder / "sitecustomize.py").write_text(code)
    return ["env", "PYTHONPATH=" + os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])]


def submit(server, frames=21, **fields):
    response = server.post_clip(**{"size": SIZE, "num_frames": frames} | fields)
    assert response.status_code == 200, response.text
    return response.json()["id"]


def download(server, job_id):
    job = server.finished_job(job_id)
    assert job["status"] == "completed", job
    response = server.http.get(f"/v1/videos/{job_id}/content")
    assert response.status_code == 200
    return response.content


def delete(server, job_id):
    assert server.http.delete(f"/v1/videos/{job_id}").json()["deleted"]


def sync_clip(server, frames=21):
    response = server.post_clip("/v1/videos/sync", size=SIZE, num_frames=frames)
    assert response.status_code == 200, response.text
    return response.content


def pixels(server, frames=21, **fields):
    return server.frames(size=SIZE, num_frames=frames, **fields).tobytes()


def chunks_made(server, session_id):
    return len(server.http.get(f"/v1/sessions/{session_id}/ledger").json().get("data", []))


def wait_running(server, job_id):
    wait_for(lambda: chunks_made(server, job_id), 180, "the clip's first chunk")


def wait_idle(server):
    wait_for(lambda: server.metric("requests_running") == server.metric("requests_waiting") == 0, what="empty slots")


def ending(viewer):
    """The error that ends a stream."""
    while (message := viewer.receive())["type"] != "error":
        assert message["type"] != "session.done", message
    assert message["fatal"], message
    return message


def cut(viewer):
    """Lose the connection, with no closing handshake."""
    viewer.socket.socket.shutdown(socket.SHUT_RDWR)


@contextmanager
def resumed(server, earlier, last=None, **fields):
    with server.connect() as socket:
        viewer = Viewer(socket)
        token = earlier.start["resume_token"]
        viewer.send("session.resume", resume_token=token, last_generation_chunk_index=last, **fields)
        yield viewer


@contextmanager
def raw_socket(server):
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        yield connection


def read_to_end(connection):
    data = b""
    with suppress(ConnectionResetError):
        while part := connection.recv(65536):
            data += part
    return data


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
