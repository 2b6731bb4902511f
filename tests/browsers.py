"""Real browsers that call nowhere but loopback, shared by tests and benchmarks."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from websockets.sync.client import connect

from tests.harness import wait_for

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
XVFB, XDOTOOL = shutil.which("Xvfb"), shutil.which("xdotool")
INSECURE_HOST = "player.test"  # loopback under a name that Chromium does not trust, as another machine's would be
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
FIREFOX_SETTINGS = {"network.dns.disabled": True, "network.proxy.type": 0, "network.trr.mode": 5}


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=CHROMIUM_FLAGS)


@contextmanager
def window(browser_type):
    """Chromium in a real window, on a virtual screen. Also yields a function that runs xdotool there."""
    command = [XVFB, "-displayfd", "1", "-screen", "0", "1000x700x24", "-nolisten", "tcp"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as screen:
        try:
            env = os.environ | {"DISPLAY": f":{int(screen.stdout.readline())}"}
            flags = [*CHROMIUM_FLAGS, "--window-position=0,0", "--window-size=1000,700"]
            with browser_type.launch(executable_path=CHROMIUM, args=flags, headless=False, env=env) as browser:
                yield browser, lambda words: subprocess.run([XDOTOOL, *words.split()], env=env, check=True)
        finally:
            screen.terminate()


@contextmanager
def firefox(folder, **settings):
    """Playwright drives only its own build of Firefox, so this speaks WebDriver BiDi to the one that people have."""
    settings = FIREFOX_SETTINGS | settings
    (folder / "user.js").write_text("".join(f"user_pref({json.dumps(pair)[1:-1]});\n" for pair in settings.items()))
    log = folder / "log.txt"
    command = [FIREFOX, "--headless", "--no-remote", "--profile", folder, "--remote-debugging-port=0"]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | {"HOME": str(folder)})
    try:
        address = wait_for(lambda: re.search(r"ws://127\.0\.0\.1:\d+", log.read_text()))[0]
        # An answer with the pictures of half a second is past the default limit of 1 MiB.
        with connect(f"{address}/session", proxy=None, open_timeout=60, max_size=None) as socket:
            yield FirefoxTab(socket)
    finally:
        process.terminate()
        process.wait()


class FirefoxTab:
    def __init__(self, socket):
        self._socket = socket
        self._call("session.new", capabilities={"alwaysMatch": {"acceptInsecureCerts": True}})
        self._context = self._call("browsingContext.getTree")["contexts"][0]["context"]

    def goto(self, url):
        self._call("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        target = {"context": self._context}
        answer = self._call("script.evaluate", expression=expression, target=target, awaitPromise=True)
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def key_down(self, key):
        keyboard = {"type": "key", "id": "keyboard", "actions": [{"type": "keyDown", "value": key}]}
        self._call("input.performActions", context=self._context, actions=[keyboard])

    def _call(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        answer = json.loads(self._socket.recv(90))
        assert answer["type"] == "success", answer
        return answer["result"]
