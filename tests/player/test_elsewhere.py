"""The player outside its usual place: in Firefox, on a page that is not secure, and in another site's page."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browsers import INSECURE_HOST
from tests.harness import wait_for
from tests.player.driver import KEY

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/embedded_player.html"


def test_firefox_plays_steers_and_resumes(firefox, proxy):
    def element(name, member):
        return firefox.evaluate(f"document.getElementById('{name}').{member}")

    def wait_until_it_moves():
        wait_for(lambda: element("status", "textContent").startswith("Live") or element("error", "textContent"))
        assert element("error", "textContent") == ""
        pictures = set()
        wait_for(lambda: pictures.add(element("world", "toDataURL()")) or len(pictures) > 8)

    firefox.goto(proxy.url)
    element("api-key", f"value = '{KEY}'")
    element("unlock", "requestSubmit()")
    wait_for(lambda: not element("start", "disabled"))
    element("start", "click()")
    firefox.key_down("d")
    wait_until_it_moves()
    session = element("session", "textContent")
    proxy.cut()
    wait_for(lambda: "Reconnecting" in element("status", "textContent"))
    proxy.down = False
    wait_until_it_moves()
    assert element("session", "textContent") == session and element("latency", "textContent").endswith(" ms")
    element("stop", "click()")
    firefox.goto("about:blank")


def test_a_page_that_is_not_secure_plays_through_media_source(proxy, open_player):
    player = open_player(proxy.url.replace("127.0.0.1", INSECURE_HOST))
    assert player.page.evaluate("[isSecureContext, typeof VideoDecoder]") == [False, "undefined"]
    player.start()
    player.page.keyboard.down("ArrowLeft")
    for interrupt in (proxy.cut, lambda: player.press("Back 5 s")):
        starts = len(player.got("video.start"))
        interrupt()
        proxy.down = False
        player.until(lambda: len(player.got("video.start")) > starts)  # noqa: B023
        player.play_on(0.5)
        picture = player.picture()
        player.until(lambda: player.picture() != picture)  # noqa: B023


def test_the_example_page_plays_from_another_origin(open_player, server, tmp_path):
    site = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    text = EXAMPLE.read_text().replace("http://127.0.0.1:8000", server.url)
    (tmp_path / "index.html").write_text(text.replace("new Server()", f"new Server({{key: '{KEY}'}})"))
    with site:
        player = open_player(f"http://127.0.0.1:{site.server_port}", key=None)
        player.play_on()
        picture = player.picture()
        player.page.keyboard.down("ArrowRight")
        player.press("Let night fall")
        player.until(lambda: sum(len(chunk["events"]) for chunk in player.got("video.chunk_metadata")) == 2)
        player.play_on()
        assert player.picture() != picture
        expect(player.status).to_contain_text("Live")
        site.shutdown()
