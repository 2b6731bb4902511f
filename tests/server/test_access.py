"""Who may use the server, what a request may reach, and what a request leaves in logs and headers."""

import asyncio
import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from websockets.exceptions import InvalidStatus

from tests.harness import GOLDEN, IMAGE, wait_for
from worldreel.server.app import ROUTERS
from worldreel.server.config import ServerConfig
from worldreel.server.record.database import Database
from worldreel.server.web.tickets import Tickets

ROUTES = [route for router in ROUTERS for route in router.routes]
SOCKETS = [route.path for route in ROUTES if not hasattr(route, "methods")]
FRIEND, STRANGER = "http://friend.test", "http://stranger.test"  # only ever sent as a header


def handshake(server, path, **options):
    try:
        with server.connect(path, **options):
            return 101
    except InvalidStatus as refusal:
        return refusal.response.status_code


def clip_from(server, source):
    fields = {"prompt": "a lake", "size": "32x32", "num_frames": 1, "seed": 1, "reference_url": source}
    return server.http.post("/v1/videos/sync", json=fields)


def refusal_of(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def pictures():
    """A web server of our own. It notes the paths that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            web.asked.append(self.path)
            self.send_response({"/image": 200, "/moved": 302}.get(self.path, 404))
            self.send_header("Location", "/image")
            self.end_headers()
            self.wfile.write(IMAGE)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        web.asked, web.url = [], f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, daemon=True).start()
        yield web
        web.shutdown()


@pytest.mark.parametrize("authorization", [None, "Bearer wrong", "Bearer", "Basic open-sesame", "Bearer sésame"])
def test_the_key_guards_every_route_but_the_probes_and_the_player(locked, authorization):
    headers = {"Authorization": authorization.encode()} if authorization else {}
    calls = {(method, route.path) for route in ROUTES for method in getattr(route, "methods", ())}
    assert len(calls) > 10 and len(SOCKETS) == 2
    with httpx.Client(base_url=locked.url, headers=headers) as stranger:
        for method, path in calls | {("GET", "/"), ("GET", "/player/index.html"), ("GET", "/unknown")}:
            response = stranger.request(method, path)
            if path in ("/", "/health", "/ready", "/player/index.html"):
                assert response.status_code == 200, path
            elif method == "HEAD":
                assert response.status_code == 401, path
            else:
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key"), path
        for path in ("/player/%2e%2e/v1/models", "/player/%2e%2e/app.py", "/health/%2e%2e/metrics"):
            assert stranger.get(path).status_code in (401, 404)
    for path in SOCKETS:
        assert handshake(locked, path, additional_headers={"Authorization": authorization or ""}) == 401
        assert handshake(locked, path) == 101
    assert "open-sesame" not in locked.log + locked.http.get("/v1/ledger").text


@pytest.mark.parametrize("path", SOCKETS)
def test_a_ticket_opens_one_socket_and_nothing_else(locked, path):
    ticket = locked.http.post("/v1/realtime/tickets").json()["ticket"]
    assert httpx.get(f"{locked.url}/v1/models?ticket={ticket}").status_code == 401
    attempts = [handshake(locked, f"{path}?ticket={name}", additional_headers={}) for name in ("x", ticket, ticket)]
    assert attempts == [401, 101, 401]
    assert ticket not in locked.log


def test_a_signed_address_reads_one_clip_and_nothing_else(locked):
    first, second = (locked.finished_job(locked.post_clip(size="16x16", num_frames=1).json()["id"]) for _ in range(2))
    url = first["content_url"]
    path, _, query = url.partition("?")
    with httpx.Client(base_url=locked.url) as page:
        assert page.get(url).content == locked.http.get(path).content
        assert page.get(url, headers={"range": "bytes=4-7"}).content == b"ftyp"
        assert page.get(f"{url}&variant=thumbnail").headers["content-type"] == "image/webp"
        others = url.replace(first["id"], second["id"]), url.replace("/content", ""), f"/v1/videos?{query}"
        for other in (*others, url.replace("=", "=9"), f"{path}?signature=%FF", path):
            assert page.get(other).status_code == 401, other
        assert page.delete(url).status_code == 401
    assert query not in locked.log


@pytest.fixture
def tickets(tmp_path):
    with closing(Database(None, tmp_path)) as database:
        yield Tickets(ServerConfig(), database)


def test_a_signed_address_expires(tickets, monkeypatch):
    fresh = tickets.signed("/a")
    monkeypatch.setattr("worldreel.server.web.tickets.SIGNED_S", -1)
    assert [tickets.opens("/a", url.partition("=")[2]) for url in (fresh, tickets.signed("/a"))] == [True, False]


def test_a_ticket_expires(tickets, monkeypatch):
    fresh = tickets.issue()
    monkeypatch.setattr("worldreel.server.web.tickets.TICKET_S", -1)
    with ThreadPoolExecutor(1) as thread:  # a browser test may have left an event loop running on this one
        redeemed = [thread.submit(asyncio.run, tickets.redeem(ticket)).result() for ticket in (tickets.issue(), fresh)]
    assert redeemed == [False, True]


def test_pages_of_other_origins_are_refused_unless_allowed(plain, locked):
    for server, origin, allowed in [
        (plain, plain.url, True),
        (plain, FRIEND, False),
        (plain, "null", False),
        (locked, FRIEND, True),
        (locked, STRANGER, False),
    ]:
        assert [handshake(server, path, origin=origin) for path in SOCKETS] == [101 if allowed else 403] * 2
        response = server.http.post("/v1/realtime/tickets", headers={"Origin": origin})
        assert response.status_code == (200 if allowed else 403)
    renamed = {"Origin": STRANGER, "Host": "stranger.test"}  # a site whose name now points at this machine
    assert plain.http.post("/v1/realtime/tickets", headers=renamed).status_code == 403


def test_cors_answers_allowed_origins_only(plain, locked):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for server, origin, expected in [(locked, FRIEND, FRIEND), (locked, STRANGER, None), (plain, FRIEND, None)]:
        preflight = httpx.options(f"{server.url}/v1/videos", headers=asking | {"Origin": origin})
        assert preflight.is_success == bool(expected)
        models = server.http.get("/v1/models", headers={"Origin": origin})
        assert models.json()["data"][0]["id"] in ("quick", "checkpoint")
        for response in (preflight, models):
            assert response.headers.get("access-control-allow-origin") == expected


def test_a_request_id_is_kept_or_made_and_reaches_the_log(plain):
    made = [plain.http.get(path).headers["x-request-id"] for path in ("/health", "/health", "/unknown")]
    assert len(set(made)) == 3
    assert plain.http.get("/health", headers={"x-request-id": "a] [b"}).headers["x-request-id"].startswith("req_")
    assert plain.http.delete("/v1/videos/x", headers={"x-request-id": "mine-1"}).headers["x-request-id"] == "mine-1"
    plain.wait_for_log("[mine-1] DELETE")


def test_a_users_text_stays_text(plain):
    text = "[/bold] %s {0} <script>\r\nX-Forged: 1\n\x1b[2J\x00'); DROP TABLE jobs; 湖"
    created = plain.post_clip(prompt=text, num_frames=1, files={"input_reference": ("a\nX-Forged: 1", IMAGE)})
    assert plain.finished_job(created.json()["id"])["prompt"] == text
    responses = [
        plain.http.get(f"/v1/videos/{created.json()['id']}/content"),
        plain.post_clip("/v1/videos/sync", prompt=text, num_frames=1),
        plain.http.post("/v1/videos", json={"prompt": "a", text: 1}),
        plain.http.delete("/v1/videos/x%0AX-Forged:%201%1B"),
    ]
    assert [response.status_code for response in responses] == [200, 200, 400, 404]
    assert all("forged" not in str(response.headers).lower() for response in responses)
    assert all(response.headers["x-content-type-options"] == "nosniff" for response in responses)
    with plain.stream(prompt=text, num_frames=1) as viewer:
        viewer.chunks()
    assert viewer.start["config"]["prompt"] == text
    plain.wait_for_log(f"{viewer.start['session_id']} completed")
    assert not any(mark in plain.log for mark in ("\nX-Forged", "\x1b[2J", "DROP TABLE"))


def test_urls_and_paths_are_off_by_default(plain, pictures):
    pictures.asked.clear()
    assert "--image-hosts" in refusal_of(clip_from(plain, f"{pictures.url}/image"))
    assert "--file-root" in refusal_of(clip_from(plain, str(GOLDEN / "image.png")))
    assert "--file-root" in refusal_of(plain.post_clip(extra_params=json.dumps({"action_path": str(GOLDEN / "path")})))
    assert pictures.asked == []


def test_allowed_urls_and_paths_give_the_uploaded_images_clip(locked, pictures, file_root):
    uploaded = locked.post_clip("/v1/videos/sync", size="32x32", num_frames=1)
    assert uploaded.status_code == 200
    for source in (f"{pictures.url}/image", "image.png", str(file_root / "image.png")):
        assert clip_from(locked, source).content == uploaded.content


def test_allowing_one_host_or_folder_allows_no_other(locked, pictures, file_root):
    pictures.asked.clear()
    assert "--image-hosts" in refusal_of(clip_from(locked, f"http://localhost:{pictures.server_port}/image"))
    assert "302" in refusal_of(clip_from(locked, f"{pictures.url}/moved"))
    assert "404" in refusal_of(clip_from(locked, f"{pictures.url}/missing"))
    assert pictures.asked == ["/moved", "/missing"]
    for name in ("../image.png", str(file_root.parent / "image.png"), "link.png", "missing.png", "a\x00", "a" * 5000):
        assert "not in the server's file root" in refusal_of(clip_from(locked, name))
    assert "file root" in refusal_of(locked.post_clip(extra_params='{"action_path": ".."}'))


def test_a_body_over_the_limit_is_refused_before_it_is_sent_or_as_it_passes_the_limit(plain):
    connection = http.client.HTTPConnection(plain.url.removeprefix("http://"), timeout=90)
    connection.request("POST", "/v1/videos", headers={"Content-Length": str(100 * 2**20 + 1)})
    assert connection.getresponse().status == 413
    connection.close()
    unannounced = (bytes(2**20) for _ in range(101))
    response = httpx.post(
        f"{plain.url}/v1/videos", content=unannounced, headers={"content-type": "application/json"}, timeout=90
    )
    assert (response.status_code, response.json()["error"]["code"]) == (413, "too_large")


def test_only_so_many_requests_may_be_on_their_way(plain):
    def attempt():
        return plain.http.post("/v1/videos", json={})

    with ExitStack() as uploads:
        for _ in range(64):
            connection = http.client.HTTPConnection(plain.url.removeprefix("http://"))
            uploads.callback(connection.close)
            connection.request(
                "POST", "/v1/videos", headers={"Content-Length": "9", "Content-Type": "application/json"}
            )
        wait_for(lambda: attempt().status_code == 429)
        assert int(attempt().headers["retry-after"]) > 0
    wait_for(lambda: attempt().status_code == 400)
