"""Which way the demo's picture looks, from the canvas's pixels alone. Shared by tests and benchmarks."""

import base64
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 96, 64
LENS = np.array([[64, 0, 48], [0, 64, 25], [0, 0, 1.0]])  # of the renderer that the demo was trained on
PIXELS = np.stack([*np.meshgrid(np.arange(WIDTH) + 0.5, np.arange(HEIGHT) + 0.5), np.ones((HEIGHT, WIDTH))])
HORIZON = 24  # the rows above it are so far away that walking does not move them
DEGREES_PER_PIXEL = 0.1  # of the mouse

# This callback comes after the player's own, so it sees what each refresh of the display will show.
WATCH = """() => {
    const canvas = document.querySelector("canvas");
    const copy = new OffscreenCanvas(96, 64).getContext("2d", {willReadFrequently: true});
    const watched = (window.watched = {views: [], inputs: []});
    for (const type of ["keydown", "keyup", "mousemove"]) {
        addEventListener(type, (event) => watched.inputs.push(event.timeStamp), true);
    }
    const look = () => {
        if (window.watched !== watched) return;
        requestAnimationFrame(look);
        copy.drawImage(canvas, 0, 0, 96, 64);
        watched.views.push([performance.now(), copy.getImageData(0, 0, 96, 64).data]);
    };
    requestAnimationFrame(look);
}"""
TAKE = """() => {
    const {views, inputs} = watched;
    window.watched = null;
    return [inputs, views.map(([at, pixels]) => [at, btoa(String.fromCharCode(...pixels))])];
}"""
MOVE_MOUSE = """async ([movementX, movementY, count]) => {
    for (let step = 0; step < count; step++) {
        document.querySelector("canvas").dispatchEvent(new MouseEvent("mousemove", {movementX, movementY}));
        await new Promise((resolve) => setTimeout(resolve, 16));
    }
}"""


class Watched(NamedTuple):
    inputs_ms: list[float]
    times_ms: np.ndarray
    pictures: np.ndarray  # one for each refresh of the display

    def headings(self, rows=HEIGHT):
        """[refreshes, 2]: degrees right and up from the top `rows` of the first picture, which must have been level."""
        found, first = [np.zeros(2)], self.pictures[0, :rows]
        for before, picture in zip(self.pictures, self.pictures[1:], strict=False):
            found.append(found[-1] if (before == picture).all() else heading(first, picture, found[-1]))
        return np.array(found)


def watch(page):
    page.evaluate(WATCH)
    page.wait_for_function("() => watched.views.length")


def take(page):
    return unpack(*page.evaluate(TAKE))


def unpack(inputs, views):
    pixels = np.frombuffer(b"".join(base64.b64decode(text) for _, text in views), np.uint8)
    return Watched(inputs, np.array([at for at, _ in views]), pixels.reshape(-1, HEIGHT, WIDTH, 4)[..., :3])


def take_mouse(page):
    page.locator("canvas").click()
    page.wait_for_function("() => document.pointerLockElement")


def move_mouse(page, right, up, steps=10):
    """By degrees. A browser without a window has no mouse that could move while it is locked."""
    page.evaluate(MOVE_MOUSE, [round(right / steps / DEGREES_PER_PIXEL), round(-up / steps / DEGREES_PER_PIXEL), steps])


def heading(first, picture, guess):
    """The turn of `first` that is most like `picture`, to a tenth of a degree."""
    first, picture = first.astype(np.float32), picture.astype(np.float32)
    best, least = guess, difference(first, picture, guess)
    for step in (3, 1, 0.3, 0.1):
        while True:
            tries = [best + step * np.array(way) for way in ((1, 0), (-1, 0), (0, 1), (0, -1))]
            differences = [difference(first, picture, turn) for turn in tries]
            if min(differences) >= least:
                break
            best, least = tries[np.argmin(differences)], min(differences)
    return best


def difference(first, picture, turn):
    (sin_yaw, sin_pitch), (cos_yaw, cos_pitch) = np.sin(np.radians(turn)), np.cos(np.radians(turn))
    pan = np.array([[cos_yaw, 0, sin_yaw], [0, 1, 0], [-sin_yaw, 0, cos_yaw]])
    tilt = np.array([[1, 0, 0], [0, cos_pitch, -sin_pitch], [0, sin_pitch, cos_pitch]])
    rays = LENS @ pan @ tilt @ np.linalg.inv(LENS) @ PIXELS.reshape(3, -1)
    x, y = rays[:2] / rays[2] - 0.5
    inside = (x >= 0) & (x < WIDTH - 1) & (y >= 0) & (y < len(first) - 1)
    (column, across), (row, down) = np.divmod(x[inside], 1), np.divmod(y[inside], 1)
    column, row, across, down = column.astype(int), row.astype(int), across[:, None], down[:, None]
    upper, lower = (first[at, column] * (1 - across) + first[at, column + 1] * across for at in (row, row + 1))
    return np.abs(upper * (1 - down) + lower * down - picture.reshape(-1, 3)[inside]).mean()


def swing_back(headings, turn):
    """The most by which the view has ever gone back against the direction of `turn`."""
    along = headings @ turn / np.linalg.norm(turn)
    return (np.maximum.accumulate(along) - along).max()
