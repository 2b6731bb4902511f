"""The page's forms, controls and layout."""

import io

import pytest
from PIL import Image
from pillow_heif import from_pillow
from playwright.sync_api import expect

from tests.harness import IMAGE
from worldreel.engine.checkpoints.find import DEMO

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="window.hacked=1"><b>snow</b>'


def test_a_prompt_stays_text_and_typing_does_not_steer(open_player, server):
    player = open_player(server.url, has_touch=True, viewport={"width": 360, "height": 740})
    page, caption = player.page, player.page.locator("#caption")
    player.press("snow")
    page.get_by_label("Prompt").fill(HTML)
    page.get_by_label("Size").fill("48x32")
    player.start()
    expect(caption).to_have_text(HTML)
    assert page.locator("#caption *").count() == 0
    expect(player.notes).to_contain_text("not 48x32")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert b"".join(player.uploaded) == next((DEMO / "images").glob("*snow*")).read_bytes()

    page.keyboard.down("d")
    page.get_by_label("Prompt").fill("")
    page.keyboard.up("d")
    page.keyboard.type("<i>was</i>")
    page.keyboard.press("Enter")
    expect(caption).to_have_text("<i>was</i>")  # only once the server has applied it
    assert page.locator("#caption *").count() == 0 and page.evaluate("window.hacked") is None

    page.dispatch_event("body", "keydown", {"code": "KeyW", "key": "z"})  # a French keyboard
    page.evaluate("dispatchEvent(new Event('blur'))")
    page.get_by_label("Look up").tap()
    page.get_by_label("Move back").press("Enter")
    player.until(lambda: len(player.motions()) >= 8)
    assert player.motions() == [{"right": 1}, {}, {"forward": 1}, {}, {"pitch": 1}, {}, {"forward": -1}, {}]


def test_a_wrong_key_and_files_of_every_kind_are_explained(open_player, server):
    player = open_player(server.url, key="wröng ключ")
    page, chosen = player.page, player.page.locator("#images [aria-pressed=true]")
    expect(player.error).to_have_text("The server did not accept that API key.")
    player.unlock()
    page.wait_for_selector("#start:enabled")
    page.evaluate(
        """bytes => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.png"));
            document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
        }""",
        list(IMAGE),
    )
    expect(chosen).to_have_attribute("title", "dropped.png")
    svg = b'<svg xmlns="http://www.w3.org/2000/svg"/>'  # a browser shows it, and the server does not read it
    for content, cause in ((b"not a picture", "not a JPEG"), (IMAGE[:20], "damaged"), (svg, "not a"), (b"", "empty")):
        player.pick("notes.png", content)
        expect(player.error).to_contain_text(cause)
        expect(chosen).to_have_attribute("title", "dropped.png")
        assert page.locator("#preview").evaluate("image => image.checkVisibility() && image.naturalWidth")

    heic = io.BytesIO()
    from_pillow(Image.open(io.BytesIO(IMAGE)).convert("RGB")).save(heic)
    player.pick("photo.heic", heic.getvalue()[:-200])  # only the server can tell that it is cut short
    player.press("Start")
    expect(player.error).to_contain_text("The image cannot be used")
    player.pick("photo.heic", heic.getvalue())
    expect(player.error).to_be_hidden()
    expect(player.notes).to_contain_text("cannot show photo.heic, but the server can read it")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth || !image.checkVisibility())")
    player.start()


def test_mouse_gamepad_sticks_and_speed_move_the_camera_smoothly(open_player, server):
    player = open_player(server.url, has_touch=True)
    page = player.page

    def holds(**amounts):
        player.until(lambda: player.motions()[-1:] == [amounts])

    player.start()
    page.locator("canvas").click()
    page.wait_for_function("() => document.pointerLockElement")
    for _ in range(3):
        page.locator("canvas").evaluate("c => c.dispatchEvent(new MouseEvent('mousemove', {movementX: 100}))")
    player.until(lambda: sum(motion.get("look", [0])[0] for motion in player.motions()) == pytest.approx(30))
    sine = pytest.approx(0.5, abs=0.001)  # of 30 degrees to the right
    player.until(lambda: player.got("video.chunk_metadata")[-1]["poses"][-1][0][2] == sine)
    page.evaluate("document.exitPointerLock()")

    # No browser can be given a gamepad from outside.
    page.evaluate("() => { navigator.getGamepads = () => [null, {mapping: 'standard', axes: [0.05, -1, 0.575, 0]}] }")
    holds(forward=1, yaw=0.5)
    page.get_by_label("Speed").fill("2")
    holds(forward=2, yaw=0.5)
    page.evaluate("() => { navigator.getGamepads = () => [] }")
    holds()

    def finger(name, across, up):
        box = page.get_by_role("group", name=name, exact=True).bounding_box()
        return {
            "x": box["x"] + box["width"] * (0.5 + across),
            "y": box["y"] + box["height"] * (0.5 - up),
            "id": len(name) + (name == "Look"),
        }

    touch = page.context.new_cdp_session(page)
    for kind, up, across in (("touchStart", 0, 0), ("touchMove", 0.1725, -0.8)):  # half way, and off the stick
        fingers = [finger("Move", 0, up), finger("Look", across, 0)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    holds(forward=1, yaw=-1)
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    holds()

    player.press("Full screen")
    page.wait_for_function("() => document.fullscreenElement?.id === 'stage'")
    expect(player.button("Stop")).to_be_in_viewport(ratio=1)
    assert player.got("error") == []


def test_a_phone_on_its_side_shows_picture_controls_stop_and_errors(open_player, server):
    player = open_player(server.url, has_touch=True, is_mobile=True, viewport={"width": 844, "height": 390})
    page = player.page
    player.start()
    player.pick("notes.txt", b"not a picture")
    expect(player.error).to_be_visible()
    for width, height in ((844, 390), (667, 375), (568, 320)):
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("scrollTo(0, 0)")
        for part in ("canvas", "#move", "#look", "#stop", "#back", "#speed", "#full-screen", "#status", "#error"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99, timeout=5000)
        assert page.locator("canvas").bounding_box()["height"] > 0.6 * height
        assert page.evaluate("document.documentElement.scrollWidth") == width
