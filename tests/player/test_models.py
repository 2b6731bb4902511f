"""What the page asks of models other than the demo, and what it shows of them."""

import pytest
from playwright.sync_api import expect

from tests.harness import GOLDEN, Server

pytestmark = pytest.mark.slow


def test_a_model_without_poses_is_steered_by_keys_alone(open_player, abot_models, tmp_path):
    with Server(tmp_path / "data", model=abot_models[96], max_streams=1, max_size="160x96") as server:
        player = open_player(server.url, key=None)
        page = player.page
        expect(page.locator("#hint")).to_have_text("This model takes only keys")
        for name in ("pace", "instant", "look-figure"):
            expect(page.locator(f"#{name}")).to_be_hidden()
        player.prompt.fill("a lake")
        player.press("Start")
        expect(player.error).to_contain_text("pick, drop or paste one")
        player.pick("lake.png", (GOLDEN / "image.png").read_bytes())
        expect(page.locator("#preview")).to_be_visible()
        page.get_by_label("Size").fill("80x48")
        player.press("Start")
        expect(player.error).to_contain_text("32")
        page.get_by_label("Size").fill("96x64")
        player.start()
        assert "upscale" not in player.said("session.start")[-1]

        page.locator("canvas").click()
        page.keyboard.down("ArrowRight")
        expect(page.locator("#latency")).to_contain_text(" ms")
        assert player.motions() == [{"yaw": 1}] and page.evaluate("document.pointerLockElement") is None
        assert len(player.got("error")) == 1  # of the size


def test_the_largest_upscale_that_a_screen_can_use_is_asked_for(open_player, server):
    def asked(factors, size=None, **fields):
        model = {"upscale_factors": factors, "native_size": None, "max_size": "832x480"}
        return page.evaluate(
            """async ([model, request]) => {
                const {withDefaults} = await import("./player/defaults.js");
                return (await withDefaults({model: () => model}, request)).upscale;
            }""",
            [model, {"size": size, **fields}],
        )

    page = open_player(server.url, key=None).page
    assert [asked([1, 2, 4], size) for size in ("96x64", None, "1280x704", "1920x1088")] == [4, 2, 2, None]
    assert [asked([1], "96x64"), asked([1, 2], "96x64"), asked([1, 2, 4], upscale=1)] == [None, 2, 1]
