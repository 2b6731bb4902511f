"""Tokens: how they are made, where they work, and what their end does to all that runs under them."""

import hashlib

import httpx
import pytest
from websockets.exceptions import InvalidStatus

import worldreel
from tests.harness import GOLDEN, IMAGE, Viewer
from tests.tokens import SMALL, STEPPED, holding, last_error, problem, stop, with_token
from tests.watching import step, watcher

ODD_NAME = "<b>湖'); DROP TABLE sessions; %s\r\nX-Forged: 1"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({}, "user"),
        ({"user": ""}, "user"),
        ({"user": "a\0"}, "user"),
        ({"user": "a" * 257}, "user"),
        ({"user": "a", "scope": "admin"}, "scope"),
        ({"user": "a", "max_second": 5}, "max_second"),
        ({"user": "a", "max_seconds": 0}, "max_seconds"),
        ({"user": "a", "max_streams": True}, "max_streams"),
        ({"user": "a", "expires_in": 10**9}, "expires_in"),
        ({"user": "a", "session": "x"}, "session"),
        ({"scope": "watch"}, "session"),
        ({"scope": "watch", "session": "x", "max_seconds": 5}, "max_seconds"),
    ],
)
def test_a_bad_field_is_named(locked, fields, param):
    assert problem(locked.http.post("/v1/tokens", json=fields)) == (400, "invalid_request", param)


def test_a_server_without_an_api_key_makes_no_token(plain):
    assert "--api-key" in plain.http.post("/v1/tokens", json={"user": "ann"}).json()["error"]["message"]


def test_a_ticket_refuses_options_and_has_its_tokens_rights(locked):
    for options in ({"json": {"max_seconds": 5}}, {"data": {"scope": "watch"}}, {"params": {"scope": "watch"}}):
        assert "POST /v1/tokens" in locked.http.post("/v1/realtime/tickets", **options).json()["error"]["message"]
    assert locked.http.post("/v1/realtime/tickets", json={}).status_code == 200
    ann, nobody = with_token(locked), holding(locked, None)
    first, second, third = (ann.http.post("/v1/realtime/tickets").json()["ticket"] for _ in range(3))
    with nobody.connect(f"/v1/realtime/video?ticket={first}") as socket:
        Viewer(socket).send("session.start", prompt="a lake", user="bob")
        assert last_error(Viewer(socket))["param"] == "user"
    locked.http.delete(f"/v1/tokens/{ann.token['id']}")
    for ticket in (second, third.replace(f"_{ann.token['id']}", "")):
        with pytest.raises(InvalidStatus, match="401"), nobody.connect(f"/v1/realtime/video?ticket={ticket}"):
            pass


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the SDK's, about OpenAI's own service
def test_a_token_works_for_the_python_client_and_the_openai_sdk_and_is_never_stored(locked):
    import openai

    ann = with_token(locked, user=ODD_NAME)
    secret, image = ann.token["token"], GOLDEN / "image.png"
    with worldreel.Client(locked.url, api_key=secret) as client:
        assert client.clip("a lake", image, frames=1, **SMALL).mp4[4:8] == b"ftyp"
        with client.stream("a lake", image, **SMALL) as stream:
            stream.step("w")
            with stream.fork() as fork:
                assert len(fork.step("a").frames) == 12
    with openai.OpenAI(base_url=f"{locked.url}/v1", api_key=secret) as sdk:
        video = sdk.videos.create_and_poll(prompt="a lake", input_reference=IMAGE, extra_body={"num_frames": 1} | SMALL)
        assert [found.id for found in sdk.videos.list()] == [video.id]
        assert sdk.videos.download_content(video.id).content[4:8] == b"ftyp"
        assert sdk.videos.delete(video.id).deleted
    stored = b"".join(file.read_bytes() for file in locked.folder.glob("*.sqlite*"))
    assert ann.token["id"].encode() in stored and secret.encode() not in stored
    assert hashlib.sha256(secret.encode()).hexdigest().encode() not in stored  # a new API key ends its tokens
    assert not any(text in locked.log + locked.http.get("/metrics").text for text in (secret, "DROP TABLE"))


def test_a_token_names_no_file_of_the_server(locked):
    fields = {"prompt": "a lake", "num_frames": 1, "reference_url": "image.png"} | SMALL
    assert locked.http.post("/v1/videos/sync", json=fields).status_code == 200
    assert problem(with_token(locked).http.post("/v1/videos/sync", json=fields))[::2] == (400, "reference_url")


def test_revoking_ends_the_stream_its_watchers_and_its_clips_and_keeps_the_walk(locked):
    ann = with_token(locked)
    with ann.stream(**STEPPED) as player:
        step(player)
        session = player.start["session_id"]
        link = with_token(ann, scope="watch", session=session)
        assert (link.token["user"], link.token["expires_at"]) == (ann.token["user"], ann.token["expires_at"])
        longer = {"scope": "watch", "session": session, "expires_in": 7200}
        assert problem(ann.http.post("/v1/tokens", json=longer))[::2] == (400, "expires_in")
        clip = ann.post_clip(num_frames=9601, **SMALL).json()["id"]
        address = f"{locked.url}/v1/sessions/{session}/live.mjpeg?token={link.token['token']}"
        with watcher(link, session) as viewer, httpx.stream("GET", address, timeout=90, trust_env=False) as pictures:
            viewer.chunk()
            assert locked.http.delete(f"/v1/tokens/{ann.token['id']}").json()["deleted"]
            assert last_error(player)["code"] == last_error(viewer)["code"] == "token_revoked"
            with pytest.raises(httpx.TransportError, match=r"closed|reset"):
                pictures.read()
    assert locked.finished_job(clip)["error"]["code"] == "token_revoked"
    assert problem(ann.http.get("/v1/models")) == problem(httpx.get(address)) == (401, "token_revoked", None)
    assert with_token(locked, user=ann.token["user"]).http.get(f"/v1/sessions/{session}/walk").status_code == 200
    locked.http.delete(f"/v1/videos/{clip}")


def test_a_player_takes_a_link_back_and_plays_on(locked):
    ann = with_token(locked)
    with ann.stream(**STEPPED) as player:
        step(player)
        link = with_token(ann, scope="watch", session=player.start["session_id"])
        with watcher(link, player.start["session_id"]) as viewer:
            viewer.chunk()
            assert ann.http.delete(f"/v1/tokens/{link.token['id']}").status_code == 200
            assert last_error(viewer)["code"] == "token_revoked"
        assert len(step(player)) == 12
        stop(player)


def test_a_stream_ends_when_its_token_expires(locked):
    ann = with_token(locked, expires_in=3)
    with ann.stream(**STEPPED) as player:
        assert last_error(player)["code"] == "token_expired"
    assert problem(ann.http.get("/v1/models")) == (401, "token_expired", None)
