"""The page's forms, controls and layout."""

import io

import numpy as np
import pytest
from PIL import Image
from pillow_heif import register_heif_opener
from playwright.sync_api import expect

from tests.harness import IMAGE
from tests.player.driver import Player
from worldreel.engine.checkpoints.find import DEMO

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="window.hacked=1"><b>snow</b>'


def encoded(image, kind, **options):
    register_heif_opener()
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def test_a_prompt_stays_text_and_typing_does_not_steer(open_player, server):
    player = open_player(f"{server.url}/?reproject=0", has_touch=True, viewport={"width": 360, "height": 740})
    page, caption = player.page, player.page.locator("#caption")
    player.press("snow.png")
    player.prompt.fill(HTML)
    page.get_by_label("Size").fill("48x32")
    player.start()
    expect(caption).to_have_text(HTML)
    assert page.locator("#caption *").count() == 0
    expect(player.notes).to_contain_text("not 48x32")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert b"".join(player.uploaded) == next((DEMO / "images").glob("*snow*")).read_bytes()

    page.keyboard.down("d")
    player.prompt.fill("")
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
    expect(player.error).to_have_text("The server did not accept that API key or token.")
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

    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (120, 160, 3), np.uint8))
    halves = [encoded(noise, kind) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF", "HEIF")]
    halves = [whole[: len(whole) // 2] for whole in (*halves, encoded(noise, "JPEG", progressive=True))]
    for content, cause in (
        *((half, "damaged or cut short.") for half in halves),
        (encoded(Image.new("1", (12_000, 11_000)), "PNG"), "too large: it has 12000"),
    ):
        player.press("Dismiss")
        player.pick("download.bin", content)
        expect(player.error).to_contain_text(cause)
        expect(chosen).to_have_attribute("title", "dropped.png")
    player.pick("camera.jpg", encoded(noise, "JPEG")[:-2])  # whole, but for the end marker
    expect(chosen).to_have_attribute("title", "camera.jpg")

    player.pick("scan.tiff", encoded(noise, "TIFF")[:-2000])  # only the server can tell that it is cut short
    player.press("Start")
    expect(player.error).to_have_text("The image cannot be used: the image is damaged or cut short.")
    expect(chosen).to_have_attribute("title", "camera.jpg")
    player.pick("photo.heic", encoded(noise, "HEIF"))
    expect(player.error).to_be_hidden()
    expect(player.notes).to_contain_text("cannot show photo.heic, but the server can read it")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth || !image.checkVisibility())")
    player.start()


def test_mouse_gamepad_sticks_and_speed_move_the_camera_smoothly(open_player, server):
    player = open_player(f"{server.url}/?reproject=0", has_touch=True)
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
    page.get_by_label("Speed").focus()
    page.keyboard.down("w")
    holds(forward=2)
    page.keyboard.press("ArrowLeft")  # this one is the slider's
    holds(forward=1.75)
    page.keyboard.up("w")
    page.get_by_label("Speed").fill("2")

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


def test_a_phone_on_its_side_or_a_large_zoom_shows_picture_controls_prompt_and_messages(open_player, server):
    player = open_player(server.url, has_touch=True, is_mobile=True, viewport={"width": 844, "height": 390})
    page = player.page
    page.get_by_label("Size").fill("48x32")  # for a note
    player.start()
    player.pick("notes.txt", b"not a picture")
    expect(player.error).to_be_visible()
    names = "move look stop back speed full-screen status error notes prompt apply"
    for width, height in ((844, 390), (640, 360), (568, 320)):  # the second is a laptop at 200%
        page.set_viewport_size({"width": width, "height": height})
        page.evaluate("scrollTo(0, 0)")
        for part in ("canvas", *(f"#{name}" for name in names.split())):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99, timeout=5000)
        assert page.locator("canvas").bounding_box()["height"] > 0.6 * height
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("header").bounding_box()["y"] < page.locator("#ledger").bounding_box()["y"]


def test_keys_are_let_go_when_escape_ends_mouse_look_or_full_screen(window, server):
    """Only a real window keeps the keyup that follows."""
    browser, xdotool = window
    player = Player(page := browser.new_page(no_viewport=True))
    page.goto(server.url)
    player.unlock()
    player.start()
    xdotool("mousemove 300 330")  # with no window manager, the keys go to the window under the pointer
    for enter, has_entered in (
        (lambda: xdotool("click 1"), "document.pointerLockElement"),
        (lambda: player.press("Full screen"), "document.fullscreenElement"),
    ):
        enter()
        page.wait_for_function(f"() => {has_entered}")
        xdotool("keydown w")
        player.until(lambda: player.motions()[-1:] == [{"forward": 1}])
        xdotool("key Escape")
        page.wait_for_function(f"() => !{has_entered}")
        xdotool("keyup w")
        player.until(lambda: player.motions()[-1] == {})
    xdotool("keydown w")
    player.until(lambda: player.motions()[-1] == {"forward": 1})
    xdotool("click 3 sleep 0.3 keyup w")
    player.until(lambda: player.motions()[-1] == {})
    page.goto("about:blank")


def test_a_held_number_adds_its_phrase_and_a_cut_prompt_is_warned_of(player):
    page, base = player.page, "a walk through the hills"
    player.start()
    page.keyboard.down("3")  # the model's own
    expect(player.caption).to_have_text(f"{base} at night")
    expect(player.prompt).to_have_value(base)
    page.keyboard.up("3")
    expect(player.caption).to_have_text(base)

    page.get_by_text("Events: hold").click()
    page.get_by_label("Event 9").press_sequentially("1 <b>storm</b>")
    page.keyboard.press("Enter")
    page.keyboard.press("9")  # a tap lasts until it has been seen
    player.until(lambda: len(player.prompts()) == 4)
    assert player.prompts() == [f"{base} at night", base, f"{base} 1 <b>storm</b>", base]
    tap = player.said("session.interaction")[-2]["interaction"]["event_id"]
    assert not any({tap, str(int(tap) + 1)} <= set(chunk["started_event_ids"]) for chunk in player.chunks())

    player.enter_prompt("hills " * 600)
    expect(player.notes).to_contain_text("was cut")
    player.enter_prompt("a castle")
    expect(player.notes).not_to_contain_text("was cut")
    expect(player.notes).to_contain_text("demo knows no word of this prompt")
    player.enter_prompt(" ")
    expect(player.error).to_have_text("The prompt is empty.")
    player.enter_prompt("snow")
    expect(player.notes).to_be_hidden()
    page.reload()
    expect(player.button("9 1 <b>storm</b>")).to_be_visible()
