"""Real browsers against a real server with the demo model and one slot."""

import os

import pytest

from tests import browsers
from tests.harness import Server
from tests.player.driver import KEY, Player
from tests.proxy import Proxy
from tests.server.faults.helpers import wait_idle


def need(program, name):
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this test of the player needs {name} on PATH")


@pytest.fixture(scope="module")  # no longer, since Playwright keeps an event loop running in this thread
def browser():
    need(browsers.CHROMIUM, "Chromium")
    with browsers.chromium() as browser:
        yield browser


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
def open_player(browser):
    players = []

    def open_player(url, key=KEY, **options):
        players.append(player := Player(browser.new_page(**{"viewport": {"width": 1000, "height": 600}} | options)))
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
