"""Real browsers against a real server with the demo model and one slot."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests import browsers
from tests.harness import Server
from tests.player.driver import KEY, Player, need
from tests.proxy import Proxy
from tests.server.faults.helpers import wait_idle


@pytest.fixture(scope="module")  # no longer, since Playwright keeps an event loop running in this thread
def browser():
    need(browsers.CHROMIUM, "Chromium")
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def context(browser):
    with browser.new_context(viewport={"width": 1000, "height": 600}) as context:
        yield context


@pytest.fixture
def window(browser):
    need(browsers.XVFB, "Xvfb")
    need(browsers.XDOTOOL, "xdotool")
    with browsers.window(browser.browser_type) as window:
        yield window


@pytest.fixture
def firefox(tmp_path):
    need(browsers.FIREFOX, "Firefox")
    with browsers.firefox(tmp_path) as tab:
        yield tab


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    options = {"api_key": KEY, "max_streams": 1, "peak_tflops": 0.1, "resume_window": 120, "allow_origins": "*"}
    with Server(tmp_path_factory.mktemp("player") / "data", model="demo", **options) as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as proxy:
        yield proxy
        wait_idle(server)  # if the line were cut with the page's last words on it, the next test would lack the slot


@pytest.fixture
def open_player(browser, context):  # so that the context closes after its pages
    players = []

    def open_player(url, key=KEY, context=None, **options):
        """Pages of one `context` share their cache and their storage, as the tabs of a browser do."""
        options = {"viewport": {"width": 1000, "height": 600}} | options
        players.append(player := Player(context.new_page() if context else browser.new_page(**options)))
        player.page.goto(url)
        if key:
            player.unlock(key)
        return player

    yield open_player
    for player in players:
        player.page.goto("about:blank")  # leaving the page gives its slot back
        player.page.close()
        assert player.faults == []


@pytest.fixture
def player(proxy, open_player):
    return open_player(proxy.url)


@pytest.fixture
def plain_player(proxy, open_player):
    """Without instant look, so that the server gets the controls as they are."""
    return open_player(f"{proxy.url}/?reproject=0")


@pytest.fixture
def site(tmp_path):
    """Returns a function that puts a page on another origin, and gives its address."""
    folder = tmp_path / "site"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()

        def publish(text):
            name = f"{len(list(folder.iterdir()))}.html"
            (folder / name).write_text(text)
            return f"http://127.0.0.1:{web.server_port}/{name}"

        yield publish
        web.shutdown()
