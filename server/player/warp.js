// Draws a frame as a camera with another heading would see it. A 2D canvas is enough, so it needs no WebGL.

import { length, minus, pointMap } from "./geometry.js";
import { newContext, thumbnailer } from "./thumbnail.js";

const [COLUMNS, ROWS] = [16, 10]; // a 2D canvas has no perspective, but within one such tile that does not show
const SURROUND_WIDTH = 24; // so few pixels that what lies outside the frame is a soft blur
const UNSEEN_DEGREES = 0.02;

export class Warp {
  #context;
  #lens;
  #frame; // a copy, since a decoder wants its own back
  #pattern = null;
  #shrink;
  #colours = null;
  #surround = null;

  constructor(context, lens) {
    this.#context = context;
    this.#lens = lens;
    this.#frame = newContext(context.canvas.width, context.canvas.height);
    this.#shrink = thumbnailer(SURROUND_WIDTH, context.canvas);
  }

  setFrame(picture) {
    this.#frame.drawImage(picture, 0, 0);
    this.#pattern = null;
  }

  drawAsMade() {
    this.#context.drawImage(this.#frame.canvas, 0, 0);
  }

  /** The frame was made at heading `made`, and is drawn as seen at heading `view`. */
  draw(made, view) {
    if (length(minus(view, made)) < UNSEEN_DEGREES) return this.drawAsMade();
    if (!this.#pattern) {
      this.#pattern = this.#context.createPattern(this.#frame.canvas, "no-repeat");
      this.#colours = this.#shrink(this.#frame.canvas);
    }
    const inFrame = pointMap(this.#lens, view, made);
    this.#drawSurround(inFrame);
    this.#drawTiles(inFrame);
  }

  /** Carries the colours of the frame's edges outwards, over all that the frame does not cover. */
  #drawSurround(inFrame) {
    const { width, height } = this.#colours;
    const pixels = new ImageData(width, height);
    for (let row = 0; row < height; row++) {
      for (let column = 0; column < width; column++) {
        const [x, y] = inFrame((column + 0.5) / width, (row + 0.5) / height);
        const colour = [0, 1, 2].map((channel) => this.#colours.at(x, y, channel));
        pixels.data.set([...colour, 255], 4 * (row * width + column));
      }
    }
    this.#surround ??= newContext(width, height);
    this.#surround.putImageData(pixels, 0, 0);
    const { canvas } = this.#context;
    this.#context.drawImage(this.#surround.canvas, 0, 0, canvas.width, canvas.height);
  }

  #drawTiles(inFrame) {
    const context = this.#context;
    const { width, height } = context.canvas;
    const inFramePixels = (x, y) => {
      const [frameX, frameY] = inFrame(x / width, y / height);
      return [frameX * width, frameY * height];
    };
    const [tileWidth, tileHeight] = [Math.ceil(width / COLUMNS), Math.ceil(height / ROWS)];
    context.fillStyle = this.#pattern;
    for (let top = 0; top < height; top += tileHeight) {
      for (let left = 0; left < width; left += tileWidth) {
        // The affine map that agrees with the true one at the tile's centre.
        const [x, y] = [left + tileWidth / 2, top + tileHeight / 2];
        const centre = inFramePixels(x, y);
        const [across, down] = [minus(inFramePixels(x + 1, y), centre), minus(inFramePixels(x, y + 1), centre)];
        this.#pattern.setTransform(new DOMMatrix([...across, ...down, ...centre]).translate(-x, -y).inverse());
        context.fillRect(left, top, tileWidth, tileHeight);
      }
    }
  }
}
