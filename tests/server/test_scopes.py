"""Every route and message, tried by each kind of stranger while Ann plays. Nothing of hers may show or change."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import msgpack
import pytest
from websockets.exceptions import InvalidStatus

from tests.harness import IMAGE_URL, wait_for
from tests.tokens import SMALL, STEPPED, answer_to, holding, last_error, problem, stop, with_token
from tests.watching import step, watcher
from worldreel.server.app import ROUTERS
from worldreel.server.intake.option_fields import WALK_FIELDS
from worldreel.server.routes import realtime

# Who may use what, besides the API key. A new route or message needs a line here, and `@allow` where it is defined.
OPEN = {"GET /", "GET /watch", "GET /health", "HEAD /health", "GET /ready", "HEAD /ready"}
API_KEY_ONLY = {"GET /metrics", "GET /v1/ledger"}
FOR_WATCHERS = {
    *("GET /v1/sessions/{session_id}/live.mp4", "GET /v1/sessions/{session_id}/live.mjpeg"),
    *("POST /v1/realtime/tickets", "WS /v1/realtime/video"),
}
FOR_PLAYERS = {
    *("GET /v1/models", "GET /v1/models/{model_id}", "GET /v1/model_info", "GET /v1/start_images/{name}"),
    *("GET /openapi.json", "GET /docs", "WS /v1/realtime_video/generate"),
    *("GET /v1/videos", "POST /v1/videos", "POST /v1/videos/sync", "POST /v1/videos/extensions"),
    *("GET /v1/videos/{video_id}", "DELETE /v1/videos/{video_id}"),
    *("GET /v1/videos/{video_id}/content", "HEAD /v1/videos/{video_id}/content"),
    *("POST /v1/videos/{video_id}/remix", "POST /v1/videos/edits", "POST /v1/videos/characters"),
    *("GET /v1/videos/characters/{character_id}", "GET /v1/usage", "GET /v1/sessions", "POST /v1/sessions"),
    *("GET /v1/sessions/{session_id}", "DELETE /v1/sessions/{session_id}"),
    *("GET /v1/sessions/{session_id}/walk", "GET /v1/sessions/{session_id}/ledger"),
    *("POST /v1/tokens", "DELETE /v1/tokens/{token_id}"),
}
FIRST_MESSAGES = {"session.start", "session.resume", "session.watch"}
STEERING = {"session.interaction", "session.step", "session.playback", "session.watchers"}
HARMLESS = {"session.ping", "session.stop"}  # which concern only their own socket
NOBODYS_PARAMETERS = {"model_id", "name", "character_id"}

START = {"prompt": "a lake", "image_reference": {"image_url": IMAGE_URL}, "format": "raw"} | STEPPED


@pytest.fixture(scope="module")
def ann(locked):
    """She has a clip, an uploaded walk, a watch link and a live stream."""
    caller = with_token(locked, user="ann-of-the-scopes")
    clip = caller.finished_job(caller.post_clip(num_frames=9, **SMALL).json()["id"])["id"]
    walk = caller.http.post("/v1/sessions", content=caller.http.get(f"/v1/sessions/{clip}/walk").content).json()["id"]
    with caller.stream(group="shared-name", **STEPPED) as player:
        step(player)
        stream = player.start["session_id"]
        link = with_token(caller, scope="watch", session=stream)
        ids = {
            "session_id": [stream, clip, walk],
            "video_id": [clip],
            "token_id": [caller.token["id"], link.token["id"]],
        }
        yield SimpleNamespace(caller=caller, player=player, stream=stream, clip=clip, link=link, ids=ids)
        stop(player)
    caller.http.delete(f"/v1/videos/{clip}")


@pytest.fixture(autouse=True)
def ann_is_unharmed(ann):
    yield
    assert len(step(ann.player)) == 12
    assert ann.caller.job(ann.clip)["status"] == "completed"
    assert all(ann.caller.http.get(f"/v1/sessions/{name}/walk").is_success for name in ann.ids["session_id"])
    assert ann.link.http.post("/v1/realtime/tickets").is_success


@pytest.fixture(scope="module")
def bob(locked):
    return with_token(locked)


@pytest.fixture(scope="module")
def bobs_link(bob):
    with bob.stream(**STEPPED) as player:
        step(player)
        stop(player)
    return with_token(bob, scope="watch", session=player.start["session_id"])


@pytest.fixture(scope="module")
def routes(locked):
    """What each route declares, by method and path. The schema cannot show sockets, and hides a few routes."""
    paths = locked.http.get("/openapi.json").json()["paths"]
    found = {f"{method.upper()} {path}": it["x-allow"] for path in paths for method, it in paths[path].items()}
    for route in (route for router in ROUTERS for route in router.routes):
        for method in getattr(route, "methods", ["WS"]):
            found.setdefault(f"{method} {route.path_format}", None)
    return found


def attempts(caller, route, ids):
    """The status and error of a call with each of these ids."""
    method, path = route.split()
    names = set(re.findall(r"{(\w+)}", path)) - NOBODYS_PARAMETERS
    for value in ids[names.pop()] if names else ["x"]:
        address = re.sub(r"{\w+}", value, path)
        if method == "WS":
            try:
                with caller.connect(address):
                    yield 101, None
            except InvalidStatus as refusal:
                yield refusal.response.status_code, json.loads(refusal.response.body)["error"]
        else:
            with caller.http.stream(method, address) as response:  # a watcher's response would never end
                failed = response.is_error and method != "HEAD"
                yield response.status_code, json.loads(response.read())["error"] if failed else None


def test_every_route_and_message_says_who_may_use_it(routes):
    expected = {
        "anyone": OPEN,
        "api_key": API_KEY_ONLY,
        "api_key play": FOR_PLAYERS,
        "api_key play watch": FOR_WATCHERS,
    }
    expected = {route: roles.split() for roles, group in expected.items() for route in group}
    assert routes.keys() == expected.keys()
    assert not [route for route, declared in routes.items() if declared not in (None, expected[route])]
    source = "".join(file.read_text() for file in Path(realtime.__file__).parent.glob("*.py"))
    assert set(re.findall(r'case "(session\.\w+)"', source)) == FIRST_MESSAGES | STEERING | HARMLESS


@pytest.mark.parametrize("code", ["invalid_api_key", "token_expired", "token_revoked"])
def test_no_token_or_a_lapsed_one_opens_nothing(locked, ann, routes, code):
    caller = with_token(locked, user=ann.caller.token["user"], expires_in=1 if code == "token_expired" else 600)
    if code == "invalid_api_key":
        caller = holding(locked, None)
    elif code == "token_revoked":
        locked.http.delete(f"/v1/tokens/{caller.token['id']}")
    wait_for(lambda: caller.http.get("/v1/models").status_code == 401)
    for route in routes:
        for status, error in attempts(caller, route, ann.ids):
            assert status == (200 if route in OPEN else 401) and (error is None or error["code"] == code), route


def test_to_another_user_her_ids_are_like_ids_that_do_not_exist(ann, bob, routes):
    made_up = {name: ["made_up"] * len(values) for name, values in ann.ids.items()}
    for route in routes:
        answers = list(attempts(bob, route, ann.ids))
        assert answers == list(attempts(bob, route, made_up)), route
        if any(f"{{{name}}}" in route for name in ann.ids):
            assert {status for status, _ in answers} == {404}, route
        else:
            assert (answers[0][0] == 403) == (route in API_KEY_ONLY), route


def test_a_watch_token_shows_its_one_session_and_nothing_else(ann, bobs_link, routes):
    for route in routes.keys() - OPEN:
        for link in (ann.link, bobs_link):
            statuses = [status for status, _ in attempts(link, route, ann.ids)]
            if route not in FOR_WATCHERS:
                assert set(statuses) == {403}, route
            elif "{" in route:
                assert statuses == [200 if link is ann.link else 404, 404, 404], route


def test_only_the_routes_for_watchers_take_a_token_in_the_address(locked, ann):
    nobody, secret = holding(locked, None), ann.caller.token["token"]
    assert nobody.http.get("/v1/videos", params={"token": secret}).status_code == 401
    for given, status in ((secret, 200), ("open-sesame", 401)):
        with nobody.http.stream("GET", f"/v1/sessions/{ann.stream}/live.mp4", params={"token": given}) as response:
            assert response.status_code == status
    assert secret not in locked.log


def test_lists_and_totals_show_only_the_callers_own(locked, ann, bob, bobs_link):
    user = ann.caller.token["user"]
    for path, hers in (("/v1/videos", ann.clip), ("/v1/sessions", ann.stream), ("/v1/usage", user)):
        assert hers in ann.caller.http.get(path).text and hers in locked.http.get(path).text
        assert hers not in bob.http.get(path).text
    for path in ("/v1/sessions", "/v1/usage"):
        assert problem(bob.http.get(path, params={"user": user})) == (400, "invalid_request", "user")
    assert bob.http.get("/v1/sessions", params={"live": True}).json()["data"] == []
    for path in ("/v1/videos", "/v1/sessions"):
        assert bob.http.get(path, params={"after": ann.stream}).json()["data"] == []


def test_her_ids_inside_a_body_reach_nothing(ann, bob):
    def same_refusal(send):
        for name in ann.ids["session_id"]:
            assert send(name).status_code == 404 and send(name).json() == send("made_up").json()

    post = bob.http.post
    for field in WALK_FIELDS:
        for path in ("/v1/videos", "/v1/videos/sync"):
            same_refusal(lambda name: post(path, json={field: name, "seconds": 1}))  # noqa: B023
            same_refusal(lambda name: post(path, json={"extra_body": {field: name}, "seconds": 1}))  # noqa: B023
        for name in ann.ids["session_id"]:
            assert answer_to(bob, "session.start", **{field: name})["code"] == "not_found"
    same_refusal(lambda name: post("/v1/videos/extensions", json={"video": {"id": name}, "seconds": 1}))
    same_refusal(lambda name: post("/v1/tokens", json={"scope": "watch", "session": name}))
    her_file = {"video": ann.caller.http.get(f"/v1/videos/{ann.clip}/content").content}
    assert post("/v1/videos/extensions", data={"seconds": 1}, files=her_file).status_code == 404


def test_the_other_sockets_first_message_is_held_to_the_same_rules(ann, bob):
    for fields, words in (({"walk": ann.stream}, "no session"), ({"user": ann.caller.token["user"]}, "token's user")):
        with bob.connect("/v1/realtime_video/generate") as socket:
            socket.send(msgpack.packb({"type": "init", "prompt": "a lake", **fields}))
            assert words in msgpack.unpackb(socket.recv(90))["content"]


def test_a_token_cannot_act_as_another_user(ann, bob):
    user = ann.caller.token["user"]
    assert problem(bob.post_clip(user=user)) == problem(bob.http.post("/v1/sessions", params={"user": user}))
    assert (
        problem(bob.post_clip(user=user))[2] == answer_to(bob, "session.start", **START, user=user)["param"] == "user"
    )
    for name in (user, bob.token["user"]):
        assert problem(bob.http.post("/v1/tokens", json={"user": name})) == (403, "not_allowed", "scope")


def test_even_her_resume_token_and_her_groups_name_give_another_user_nothing(locked, ann, bob, bobs_link):
    token = ann.player.start["resume_token"]
    refusals = [answer_to(bob, "session.resume", resume_token=given) for given in (token, "made_up")]
    assert refusals[0]["code"] == "resume_failed" and refusals[0]["message"] == refusals[1]["message"]
    assert answer_to(bob, "session.watch", session_id=ann.stream)["code"] == "not_found"
    assert answer_to(bobs_link, "session.watch", session_id=ann.stream)["code"] == "not_found"
    with bob.stream(replaces=token, group="shared-name", **STEPPED) as player:
        step(player)
        assert locked.http.get(f"/v1/sessions/{ann.stream}").json()["live"]
        stop(player)


def test_a_watch_token_cannot_start_resume_or_steer(ann):
    assert answer_to(ann.link, "session.start", **START)["code"] == "not_allowed"
    assert answer_to(ann.link, "session.resume", resume_token=ann.player.start["resume_token"])["code"] == "not_allowed"
    for kind in STEERING | HARMLESS:
        assert answer_to(ann.link, kind)["param"] == "type"
    with watcher(ann.link, ann.stream) as viewer:
        for kind in STEERING | FIRST_MESSAGES:
            viewer.send(kind)
            assert "a watcher cannot steer" in last_error(viewer)["message"]
        stop(viewer)
