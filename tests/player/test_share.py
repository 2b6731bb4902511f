"""Share in the player, and the page that its link opens."""

import pytest
from playwright.sync_api import expect

from tests.browsers import INSECURE_HOST
from tests.harness import Server
from tests.player.driver import KEY
from tests.proxy import Proxy
from tests.tokens import holding

pytestmark = pytest.mark.slow

BRIGHTNESS = """picture => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  canvas.imageSmoothingQuality = "high";
  canvas.drawImage(picture, 0, 0, 1, 1);
  return canvas.getImageData(0, 0, 1, 1).data.slice(0, 3).reduce((sum, value) => sum + value) / 3;
}"""
DAY, NIGHT = 110, 70  # the demo's noon is brighter than the one, and its night darker than the other


@pytest.fixture(scope="module")
def keyless(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("keyless") / "data", model="demo", max_streams=1) as server:
        yield server


def shared_link(player):
    player.start()
    player.press("Share")
    expect(link := player.page.get_by_label("The link to watch")).to_be_visible()
    return link.input_value()


def brightness(watcher, selector="canvas"):
    return watcher.page.locator(selector).evaluate(BRIGHTNESS)


def test_a_link_follows_its_world_through_a_drop_a_rewind_and_a_stop(keyless, open_player):
    player = open_player(keyless.url, key=None)
    link = shared_link(player)
    assert link == f"{keyless.url}/watch?session={player.got('video.start')[0]['session_id']}"
    with Proxy(keyless.url) as line:
        watcher = open_player(link.replace(keyless.url, line.url), key=None)
        watcher.until(lambda: brightness(watcher) > DAY)
        expect(watcher.page.locator("#status")).to_be_hidden()
        expect(watcher.page).to_have_title("Worldreel (1 watching)")
        expect(player.button("Share")).to_contain_text("1 watching")

        line.cut()
        expect(watcher.status).to_contain_text("Reconnecting")
        expect(player.button("Share")).not_to_contain_text("watching")
        line.down = False
        expect(player.button("Share")).to_contain_text("1 watching")

        player.next_start(lambda: player.press("Back 5 s"))
        player.enter_prompt("a walk through the hills at night")
        watcher.until(lambda: brightness(watcher) < NIGHT)
        assert len(watcher.said("session.watch")) == 2  # the rewind needed no new connection

        player.press("Stop")
        expect(watcher.status).to_contain_text("The player has stopped")
        player.enter_prompt("a walk through the hills at noon")
        watcher.until(lambda: brightness(watcher) > DAY)
        expect(watcher.page.locator("#status")).to_be_hidden()


@pytest.mark.long
def test_a_frame_an_img_and_a_video_element_show_it_too(keyless, open_player, site):
    player = open_player(keyless.url, key=None)
    link = shared_link(player)
    address = f"{keyless.url}/v1/sessions/{link.partition('=')[2]}"
    tags = f'<img src="{address}/live.mjpeg"><video src="{address}/live.mp4" autoplay muted></video>'
    embedder = open_player(site(f'<iframe src="{link}"></iframe><div></div>'), key=None)
    embedder.page.locator("div").evaluate(
        "(place, tags) => { place.innerHTML = tags }", tags
    )  # they never finish loading
    expect(embedder.page.frame_locator("iframe").locator("#watchers")).to_have_text("3 watching")
    embedder.until(lambda: embedder.page.locator("img").evaluate("img => img.naturalWidth"))
    embedder.until(lambda: embedder.page.locator("video").evaluate("video => video.currentTime") > 1)


def test_with_a_key_the_link_has_a_token_that_only_watches_until_it_is_revoked(server, proxy, open_player):
    """These pages are not secure, so they play through Media Source and have no clipboard."""
    player = open_player(proxy.url.replace("127.0.0.1", INSECURE_HOST))
    with player.page.expect_response("**/v1/tokens") as made:
        link = shared_link(player)
    token = made.value.json()
    assert link.endswith(f"#token={token['token']}") and KEY not in link
    assert holding(server, token["token"]).http.get("/v1/videos").status_code == 403

    watcher = open_player(link, key=None)
    watcher.until(lambda: brightness(watcher) > DAY)
    player.next_start(lambda: player.press("Back 5 s"))
    player.enter_prompt("a walk through the hills at night")
    watcher.until(lambda: brightness(watcher) < NIGHT)

    server.http.delete(f"/v1/tokens/{token['id']}").raise_for_status()
    expect(watcher.status).to_have_text("This link was withdrawn.")
    watcher.page.reload()
    expect(watcher.status).to_have_text("This link was withdrawn.")
    watcher.page.goto(link.partition("#")[0])
    expect(watcher.status).to_contain_text("cut short")


def test_a_link_to_nothing_says_so(keyless, open_player):
    expect(open_player(f"{keyless.url}/watch", key=None).status).to_contain_text("names no world")
    expect(open_player(f"{keyless.url}/watch?session=<b>none", key=None).status).to_contain_text(
        "no world at this link"
    )
