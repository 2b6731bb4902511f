// Shows the ledger row that comes with each chunk, and the figures that only the player can measure.

import { nowS } from "./connection.js";
import { $, make, say, write } from "./dom.js";

const CHART_CHUNKS = 24; // as many as #columns has room for
const FPS_CHUNKS = 8;
const PAUSE_MS = 500; // a server that idles for this much longer than a chunk plays was not being watched
const COUNTS = ["nominal", "executed"];
const PARTS = { dit: "DiT", vae: "VAE" };
const SERVER_PARTS = ["wait_ms", "denoise_ms", "decode_ms", "encode_ms"];
const BLANK = $("ledger").cloneNode(true);

const whole = (number) => Math.round(number).toLocaleString("en");
const milliseconds = (ms) => `${ms < 10 ? ms.toFixed(1) : whole(ms)} ms`;
const percent = (share) => (share === null ? "–" : `${(100 * share).toFixed(1)}%`);

function flops(count) {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${(count / 1000 ** power).toFixed(1)} ${["", "k", "M", "G", "T", "P"][power]}`;
}

export class Ledger {
  #start;
  #totalsMs = []; // of the chart's columns
  #previous = null; // the metadata of the latest chunk
  #events = 0;
  #sumsMs = {};
  #looks = 0;
  #looksMs = 0;
  #arrivals = []; // of the chunks that count for the frame rate

  /** Wipes the last stream's figures. */
  constructor() {
    $("ledger").replaceChildren(...BLANK.cloneNode(true).childNodes);
  }

  /** `start` is the stream's video.start. */
  begin(start) {
    this.#start = start;
    write($("stream"), `${start.width}×${start.height} at ${start.fps} fps, seed ${start.config.seed ?? start.seed}`);
    write($("session"), start.session_id);
  }

  addChunk(metadata) {
    const { generation_chunk_index: index, ledger: row, previous_mfu: mfu } = metadata;
    const idleMs = 1000 * metadata.pacing.wait_seconds;
    // A chunk that is asked for at once queues behind the previous one's cache write, which has a block of its own.
    const behindCacheWriteMs = Math.max(0, (row.cache_write_ms ?? 0) - idleMs);
    const queue_ms = Math.max(0, row.queue_ms - behindCacheWriteMs);
    const totalMs = this.#showStages({ ...row, queue_ms, decode_ms: row.decode_ms + (row.upscale_ms ?? 0) });
    this.#totalsMs = [...this.#totalsMs, totalMs].slice(-CHART_CHUNKS);
    write($("chunk"), `chunk ${index}`);
    this.#showFps(row.frames, idleMs);
    this.#showDeadline(row);
    this.#showWindow(row);
    // A chunk's MFU is known only after its cache write, which is after its frames have left.
    if (mfu && this.#previous?.generation_chunk_index === index - 1) this.#showWork(this.#previous, mfu);
    this.#previous = metadata;
  }

  /** Means over the whole stream, as /metrics counts them. */
  addEvent(event) {
    const displayMs = SERVER_PARTS.reduce((rest, name) => rest - event[name], event.total_ms);
    const mean = (name, ms) => milliseconds((this.#sumsMs[name] = (this.#sumsMs[name] ?? 0) + ms) / this.#events);
    write($("events"), `mean of ${++this.#events}`);
    write($("latency"), mean("total_ms", event.total_ms));
    for (const { dataset, lastChild } of $("parts").children) {
      write(lastChild, mean(dataset.part, event[dataset.part] ?? displayMs));
    }
  }

  addLook(ms) {
    this.#looksMs += ms;
    write($("look-latency"), milliseconds(this.#looksMs / ++this.#looks));
  }

  /** Fills the legend, adds a column to the chart, and returns the chunk's total time. */
  #showStages(row) {
    const column = make("div");
    let totalMs = 0;
    for (const line of $("stages").children) {
      const ms = row[line.dataset.stage] ?? 0;
      const block = column.appendChild(make("div"));
      block.dataset.stage = line.dataset.stage;
      block.style.setProperty("--ms", ms);
      write(line.lastChild, milliseconds(ms));
      totalMs += ms;
    }
    $("columns").append(column);
    if ($("columns").children.length > CHART_CHUNKS) $("columns").firstChild.remove();
    return totalMs;
  }

  /** The second chunk is made without waiting for the playhead, so counting starts after it. So it does after a pause. */
  #showFps(frames, idleMs) {
    if (idleMs > PAUSE_MS + (1000 * frames) / this.#start.fps) this.#arrivals = [];
    this.#arrivals = [...this.#arrivals, { frames, arrivedS: nowS() }].slice(-FPS_CHUNKS - 2);
    const [first, ...later] = this.#arrivals.slice(1);
    if (!later.length) return;
    const total = later.reduce((sum, chunk) => sum + chunk.frames, 0);
    write($("fps"), (total / (later.at(-1).arrivedS - first.arrivedS)).toFixed(1));
  }

  #showDeadline({ frames, deadline_slack_ms: slackMs }) {
    const playMs = (1000 * frames) / this.#start.fps;
    $("chart").style.setProperty("--top-ms", Math.max(1.2 * playMs, ...this.#totalsMs));
    $("deadline").style.setProperty("--ms", playMs);
    say($("deadline"), `real time: ${milliseconds(playMs)}`);
    const verdict = slackMs < 0 ? "after" : "before";
    write($("slack"), slackMs === null ? "" : `Ready ${milliseconds(Math.abs(slackMs))} ${verdict} its deadline`);
    $("slack").classList.toggle("late", slackMs < 0);
  }

  #showWindow({ kv_length: length }) {
    $("kv").value = length / this.#start.kv_window;
    write($("kv-tokens"), `${whole(length)} of ${whole(this.#start.kv_window)} tokens`);
  }

  #showWork({ generation_chunk_index: index, ledger: row }, mfus) {
    const fill = (line, texts) => texts.forEach((text, column) => write(line.cells[column], text));
    for (const [part, name] of Object.entries(PARTS)) {
      const mfu = mfus[part];
      fill($(`${part}-flops`), [`${name} FLOPs`, ...COUNTS.map((count) => flops(row.flops[count][part]))]);
      fill($(`${part}-mfu`), [`${name} MFU, ${mfu.peak}`, ...COUNTS.map((count) => percent(mfu[count]))]);
      $(`${part}-mfu`).hidden = mfu.peak_tflops === null;
    }
    $("no-peak").hidden = mfus.dit.peak_tflops !== null;
    write($("work"), `chunk ${index}, ${row.precision}`);
  }
}
