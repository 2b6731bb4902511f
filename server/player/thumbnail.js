// Small copies of a frame, whose pixels are cheap to read.

export function newContext(width, height, options = {}) {
  return Object.assign(document.createElement("canvas"), { width, height }).getContext("2d", options);
}

/** Returns a function that makes a Thumbnail, `width` pixels wide, of a picture in the shape of `like`. */
export function thumbnailer(width, like) {
  const height = Math.max(2, Math.round((width * like.height) / like.width));
  const context = newContext(width, height, { willReadFrequently: true });
  context.imageSmoothingQuality = "high";
  return (picture) => {
    context.drawImage(picture, 0, 0, width, height);
    return new Thumbnail(context.getImageData(0, 0, width, height));
  };
}

class Thumbnail {
  constructor({ width, height, data }) {
    Object.assign(this, { width, height, data });
  }

  /** One colour channel at a point, in widths and heights. A point outside has the colour of the nearest edge. */
  at(x, y, channel) {
    const { width, height, data } = this;
    const column = Math.max(0, Math.min(width - 1.001, x * width - 0.5));
    const row = Math.max(0, Math.min(height - 1.001, y * height - 0.5));
    const upperLeft = 4 * (Math.floor(row) * width + Math.floor(column)) + channel;
    const across = (left) => data[left] + (column % 1) * (data[left + 4] - data[left]);
    const upper = across(upperLeft);
    return upper + (row % 1) * (across(upperLeft + 4 * width) - upper);
  }
}
