"""The player outside its usual place: in Firefox, on a page that is not secure, and in another site's page."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.browsers import INSECURE_HOST
from tests.harness import wait_for
from tests.player import views
from tests.player.driver import KEY, example_page, need, snippet_page
from tests.server.faults.helpers import wait_idle

pytestmark = pytest.mark.slow

TLS_PROXY = """
listen tls
    mode http
    timeout connect 60s
    timeout client 60s
    timeout server 60s
    bind fd@{socket} ssl crt {pem}
    server behind {target}
"""
SINGLE_STREAM = f"""<canvas></canvas><script type="module">
import {{ Controls, Server, Stream }} from "ADDRESS/player/worldreel.js";
const server = new Server({{ key: "{KEY}" }});
const model = await server.model();
const image = await server.startImage(model.start_images[0]);
const canvas = document.querySelector("canvas");
const stream = new Stream(server, canvas, {{ prompt: "hills", image, chunk_frames: model.play_chunk_frames }});
new Controls(canvas, (motion) => stream.drive(motion)).enabled = true;
</script>"""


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


@pytest.fixture
def behind_tls(tmp_path, server):
    """Returns a function that gives the address of an HTTPS proxy in front of an HTTP address."""
    need(shutil.which("haproxy"), "HAProxy")
    pem = tmp_path / "site.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
    pem.write_bytes(subprocess.run([*command, "-keyout", "-"], check=True, capture_output=True).stdout)
    with ExitStack() as stack:

        def start(url):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            target, port = urlsplit(url).netloc, listener.getsockname()[1]
            settings = tmp_path / f"{port}.cfg"
            settings.write_text(TLS_PROXY.format(socket=listener.fileno(), pem=pem, target=target))
            proxy = stack.enter_context(subprocess.Popen(["haproxy", "-f", settings], pass_fds=[listener.fileno()]))
            stack.callback(proxy.kill)
            return url.replace(f"http://{target}", f"https://127.0.0.1:{port}")

        yield start
        wait_idle(server)  # so that the page's last words get through


def test_the_example_page_plays_rewinds_saves_and_opens_behind_a_tls_proxy(behind_tls, open_player, server, site):
    player = open_player(behind_tls(site(example_page(behind_tls(server.url)))), key=None, ignore_https_errors=True)
    player.play_on()
    player.press("Let night fall")
    player.page.keyboard.down("1")
    player.until(lambda: player.prompts()[-1:] == ["a walk through the hills at night in the snow"])
    player.page.keyboard.up("1")
    player.play_on(0.5)
    walk = player.save("Save walk")
    rewound = player.next_start(lambda: player.press("Back 5 s"))
    assert rewound["first_frame"] > 0 and rewound["prompt"] == "a walk through the hills"
    opened = player.next_start(lambda: player.page.get_by_label("Open walk").set_input_files(walk))
    assert opened["first_frame"] > rewound["first_frame"] and "night" in opened["prompt"]
    player.play_on()
    picture = player.picture()
    player.page.keyboard.down("ArrowRight")
    player.until(lambda: player.picture() != picture)


@pytest.fixture
def ends_streams(server, behind_tls):  # so that it comes before the proxy's wait for an empty slot
    """A test that fails halfway leaves its page playing, and the next test would lack the slot."""
    yield
    for session in server.http.get("/v1/sessions", params={"live": True}).json()["data"]:
        server.http.delete(f"/v1/sessions/{session['id']}").raise_for_status()


def test_the_example_page_plays_reloads_and_turns_in_firefox(firefox, server, site, behind_tls, ends_streams):
    address = behind_tls(site(example_page(behind_tls(server.url))))
    for _ in range(2):  # the server would keep the first page's slot for longer than this waits
        firefox.goto(address)
        wait_for(lambda: firefox.evaluate("document.querySelector('[role=status]').textContent").startswith("Live"))
    firefox.evaluate(f"({views.WATCH})()")
    wait_for(lambda: firefox.evaluate("watched.views.length"))
    firefox.key_down("\ue014")  # the right arrow
    wait_for(lambda: firefox.evaluate("watched.views.at(-1)[0] > watched.inputs[0] + 500"))
    watched = views.unpack(*json.loads(firefox.evaluate(f"JSON.stringify(({views.TAKE})())")))
    # The page leaves while its socket is open. Its stop frees the slot, even right behind an input.
    firefox.evaluate("dispatchEvent(new Event('blur')); dispatchEvent(new Event('pagehide'))")
    wait_idle(server)
    refresh = np.argmax(watched.times_ms > watched.inputs_ms[0] + 300)
    wanted = np.array([24 * (watched.times_ms[refresh] - watched.inputs_ms[0]) / 1000, 0])
    assert views.heading(watched.pictures[0], watched.pictures[refresh], np.zeros(2))[0] > min(10, wanted[0]) / 2


def test_the_snippet_of_the_docs_says_that_it_lacks_the_key_and_plays_after_every_reload(open_player, server, site):
    player = open_player("about:blank", key=None)
    with player.page.expect_console_message(lambda line: line.text == "This server needs its API key."):
        player.page.goto(site(snippet_page(server.url, key=None)))
    whitest = "canvas => canvas.getContext('2d').getImageData(0, 0, 640, 60).data.filter((_, at) => at % 4 == 0)"
    assert player.page.locator("canvas").evaluate(f"{whitest}.includes(255)")  # the same words

    player.next_start(lambda: player.page.goto(site(snippet_page(server.url))))
    for _ in range(4):
        player.next_start(player.page.reload)  # the server would keep the only slot for longer than this waits


def test_a_page_that_was_written_for_a_single_stream_still_plays(open_player, server, site):
    player = open_player("about:blank", key=None)
    player.next_start(lambda: player.page.goto(site(SINGLE_STREAM.replace("ADDRESS", server.url))))
    player.next_start(player.page.reload)
    player.page.keyboard.down("ArrowRight")
    player.until(lambda: player.motions() == [{"yaw": 1}] and player.position() > 0.5)
