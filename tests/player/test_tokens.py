"""Strangers in a browser: the example of a public page, and the player opened with a token."""

import os
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import expect

from tests.harness import wait_for
from tests.player.driver import KEY, ROOT
from tests.tokens import usage_of, with_token

pytestmark = pytest.mark.slow


@pytest.fixture
def back_end(proxy):
    command = [sys.executable, ROOT / "examples/public_page.py", "--server", proxy.url, "--port", "0"]
    with subprocess.Popen(command, env=os.environ | {"WORLDREEL_API_KEY": KEY}) as process:
        try:
            sockets = psutil.Process(process.pid).net_connections
            (listener,) = wait_for(lambda: [found for found in sockets() if found.status == psutil.CONN_LISTEN])
            yield f"http://127.0.0.1:{listener.laddr.port}/"
        finally:
            process.kill()


def test_the_public_page_plays_rewinds_and_shares_and_never_sees_the_api_key(back_end, server, open_player, context):
    requests = []
    context.on("requestfinished", lambda request: requests.append(request))
    player = open_player(back_end, key=None, context=context)
    player.play_on()
    player.next_start(lambda: player.press("Back 5 s"))
    player.play_on()
    player.press("Share")
    link = player.until(player.page.locator("#link").inner_text)
    watcher = open_player(link, key=None)
    watcher.until(lambda: watcher.got("video.chunk_metadata"))

    assert {back_end, f"{back_end}token"} < {request.url for request in requests}
    for request in requests:
        from_back_end = request.response().text() if request.url.startswith(back_end) else ""
        assert KEY not in f"{request.url} {request.all_headers()} {from_back_end}"
    (live,) = server.http.get("/v1/sessions?live=true").json()["data"]
    assert live["user"].startswith("visitor-") and usage_of(server, user=live["user"])[0]["sessions"] == 2

    server.http.delete(f"/v1/tokens/{live['token_id']}")
    expect(player.status).to_contain_text("withdrawn")
    expect(watcher.page.locator("#status")).to_contain_text("withdrawn")


def test_the_player_takes_a_token_from_its_address_and_says_when_the_seconds_are_used_up(server, proxy, open_player):
    secret = with_token(server, max_seconds=2).token["token"]
    player = open_player(f"{proxy.url}/#token={secret}", key=None)
    player.press("Start")
    expect(player.error).to_contain_text("used up")
    assert 32 <= sum(message["num_frames"] for message in player.got("video.chunk_metadata")) < 48
    assert secret not in player.page.url
