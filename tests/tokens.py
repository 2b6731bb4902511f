"""Callers that hold a token, shared by the tests of one server and of a fleet."""

import copy
import secrets

import httpx

from tests.harness import Viewer

SMALL = {"size": "32x32"}
STEPPED = SMALL | {"lockstep": True, "resumable": True}


def holding(server, secret):
    """The same server, for a caller that has only this token, or nothing."""
    caller = copy.copy(server)
    caller.headers = {"Authorization": f"Bearer {secret}"} if secret else {}
    limits = httpx.Limits(max_keepalive_connections=0)  # so that it needs no closing
    caller.http = httpx.Client(
        base_url=server.url, headers=caller.headers, timeout=120, trust_env=False, verify=False, limits=limits
    )
    return caller


def with_token(server, **fields):
    """A caller with a new token, which is its `token`. By default it is a new user's play token."""
    fields = fields if "session" in fields else {"user": f"user-{secrets.token_hex(4)}"} | fields
    token = server.http.post("/v1/tokens", json=fields).raise_for_status().json()
    caller = holding(server, token["token"])
    caller.token = token
    return caller


def answer_to(caller, kind, /, **fields):
    """What a socket's first message gets: `video.start` or an error."""
    with caller.connect() as socket:
        viewer = Viewer(socket)
        viewer.send(kind, **fields)
        while (message := viewer.receive())["type"] not in ("video.start", "error"):
            pass
        return message


def step_until_error(player):
    """The number of frames that a stream in lockstep still gives, and the error that ends it."""
    frames = 0
    player.send("session.step")
    while (message := player.receive())["type"] != "error":
        if message["type"] == "video.chunk_metadata":
            frames += message["num_frames"]
            player.send("session.step")
    return frames, message


def last_error(viewer):
    while (message := viewer.receive())["type"] != "error":
        assert message["type"] != "session.done"
    return message


def stop(player):
    player.send("session.stop")
    player.chunks()


def problem(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["param"]


def usage_of(caller, **query):
    return caller.http.get("/v1/usage", params=query).raise_for_status().json()["data"]


def totals_of(rows, ranks=1):
    """What usage should say of these rows of the ledger."""
    stages = "conditioning_ms", "denoise_ms", "decode_ms", "upscale_ms", "cache_write_ms"
    return {
        "sessions": len({row["session_id"] for row in rows}),
        "frames": sum(row["frames"] for row in rows),
        "rank_seconds": ranks * sum(row[stage] or 0 for row in rows for stage in stages) / 1000,
        "flops": sum(part["flops_per_chunk_all_ranks"] for row in rows for part in row["nominal"].values()),
    }
