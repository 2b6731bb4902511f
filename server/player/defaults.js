// What a world asks of a model, where its page does not say.

const MAX_PIXELS = 2560 * 1440; // a larger picture would only cost time and bandwidth

/** Takes the page's own fields of session.start, and returns all of them. */
export async function withDefaults(server, request) {
  const model = await server.model();
  const upscale = bestUpscale(model, request.size);
  if (request.walk) return { upscale, ...request }; // the walk has the rest
  return { upscale, chunk_frames: model.play_chunk_frames, prompt: model.default_prompt, ...request };
}

/** The largest factor that is of use, or undefined if there is none. */
function bestUpscale({ upscale_factors = [], native_size, max_size }, size) {
  const [width, height] = (size ?? native_size ?? max_size).match(/\d+/g) ?? [];
  return upscale_factors.findLast((factor) => factor > 1 && factor ** 2 * width * height <= MAX_PIXELS);
}
