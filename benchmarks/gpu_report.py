"""From the results of gpu_table.py's rows to Markdown."""

import shlex

# A row's name in the table, and how many times the baseline's speed it should reach.
ENGINE_ROWS = {
    "exact": ("`exact`", 1.25),
    "fast": ("`fast`", 1.6),
    "fp8": ("`fast --fp8-attention`", 2.0),
    "exact-no-overlap": ("`exact --no-overlap`", None),
    "fp8-no-overlap": ("`fast --fp8-attention --no-overlap`", None),
    "exact-cudnn": ("`exact --attention cudnn`", None),
    "photo": ("`exact`, at a photograph's size", None),
    "small": ("The small model on one card, `exact`", None),
}
OTHER_WORK = ("photo", "small")  # not the baseline's
PROJECTIONS = {"four": ("`exact`", 24), "four-fp8": ("`fast --fp8-attention`", 32)}
CHUNK_FRAMES, REAL_TIME_FPS = 12, 16


def make_table(results: dict[str, dict], cards: int) -> str:
    done = {row: result["measured"] for row, result in results.items() if result["measured"]}
    devices = {one.get("device") or one.get("receipt", {}).get("run", {}).get("device") for one in done.values()}
    on_cpu = bool(devices & {"cpu", "CPU"})
    lines = ["| Row | Chunk, ms | fps | Against the baseline | Executed MFU | Target | Met |", "|---" * 7 + "|"]
    notes = ["This is a trial on a CPU. The targets are for a GPU, so none is judged."] * on_cpu

    def add(name: str, ms: float, against: float | None, use: float | None, times: float | None, fps: int = 0) -> None:
        """The target is `times` the speed of what it is `against`, or else `fps`."""
        rate = 1000 * CHUNK_FRAMES / ms
        met = against / ms >= times if against and times else rate >= fps if fps else None
        cells = [name, f"{ms:.0f}", f"{rate:.1f}", against and f"{against / ms:.2f}x", use and f"{use:.0%}"]
        cells.append(f"{times}x" if times else fps and f"{fps} fps")
        cells.append(None if on_cpu or met is None else "yes" if met else "no")
        lines.append(f"| {' | '.join(cell or '-' for cell in cells)} |")

    def add_receipt(name: str, receipt: dict, against: float | None, times: float | None, fps: int = 0) -> None:
        figures = receipt["figures"]
        add(name, figures["ms"]["chunk"]["p50"], against, figures["mfu"]["dit"]["executed"], times, fps)

    baseline, decoder = None, done.get("decoder")
    peers = {row: one["median_ms"] for row, one in done.items() if row.startswith("peer-")}
    notes += [f"The peer's DiT: {ms:.0f} ms by `{shlex.join(results[row]['command'])}`." for row, ms in peers.items()]
    if peers and decoder:
        baseline = min(peers.values()) + decoder["diffusers_ms"] / cards
        add("Baseline: the peer's fastest DiT, and diffusers' decoder", baseline, baseline, None, None)
        if cards > 1:
            notes.append(
                f"diffusers' decoder ran on one card. The baseline has 1/{cards} of its time, a perfect split."
            )
    for row, (name, times) in ENGINE_ROWS.items():
        if one := done.get(row):
            against = None if row in OTHER_WORK else baseline
            add_receipt(name, one["receipt"], against, times, REAL_TIME_FPS * (row == "small"))
            if "held" in one:
                add_receipt(f"{name}, keys held", one["held"], against, None)
            notes += describe(name, one)
    if decoder:
        add("Our decoder on one card, against diffusers'", decoder["ours_ms"], decoder["diffusers_ms"], None, 2)
        add("A tiny decoder on one card, against diffusers'", decoder["tiny_ms"], decoder["diffusers_ms"], None, None)
    for row, (name, fps) in PROJECTIONS.items():
        if share := done.get(row):
            add(f"Projection for four cards, {name}", share["projected_ms"], None, None, None, fps)
            notes.append(f"Projection, {name}: {share['share_ms']:.0f} ms measured, {share['link_ms']:.0f} ms assumed.")
    notes += [f"{name}: {rate:g}." for name, rate in done.get("rates", {}).items()]
    notes += [f"Did not finish, {row}: {result['failure']}" for row, result in results.items() if result["failure"]]
    return "\n".join([*lines, "", *(f"- {note}" for note in notes), ""])


def describe(name: str, result: dict) -> list[str]:
    receipt = result["receipt"]
    run, times = receipt["run"], receipt["figures"]["ms"]
    stages = ", ".join(f"{stage} {times[stage]['p50']:.0f}" for stage in ("denoise", "decode", "cache_write"))
    setting = f"{run['model']}, {receipt['workload']['size']}, {run['ranks']} x {run['device_name']}"
    notes = [f"{name}: {setting}, {run['attention']}; {stages} ms."]
    if error := result.get("error"):
        rms = error["rms_by_chunk"]
        notes.append(
            f"{name} against `exact` over {len(rms)} chunks: PSNR {error['psnr_db']:.1f} dB; "
            f"RMS {rms[0]:.1f} levels in the first chunk, {rms[-1]:.1f} in the last."
        )
    if trace := result.get("trace"):
        longest = "; ".join(f"{ms:.0f} `{kernel[:60]}`" for kernel, ms in list(trace["kernels_ms"].items())[:6])
        busy = sum(trace["busy_ms"].values())
        notes.append(f"{name}, traced: GPU busy {busy:.0f} ms, {trace['host_waits']} host waits. In ms: {longest}.")
    return notes
