"""From the results of gpu_table.py's rows to Markdown."""

import shlex

ENGINE_ROWS = {
    "exact": "`exact`",
    "fast": "`fast`",
    "fp8": "`fast --fp8-attention`",
    "exact-no-overlap": "`exact --no-overlap`",
    "fp8-no-overlap": "`fast --fp8-attention --no-overlap`",
    "exact-cudnn": "`exact --attention cudnn`",
    "photo": "`exact`, at a photograph's size",
    "small": "The small model on one card, `exact`",
    "abot": "ABot-World on one card, `exact`",
    "abot-fast": "ABot-World on one card, `fast --decoder tiny`",
}
OTHER_WORK = ("photo", "small", "abot", "abot-fast")  # not the baseline's
PROJECTIONS = {"four": "`exact`", "four-fp8": "`fast --fp8-attention`"}
CHUNK_FRAMES = 12


def make_table(results: dict[str, dict], cards: int) -> str:
    done = {row: result["measured"] for row, result in results.items() if result["measured"]}
    devices = {one.get("device") or one.get("receipt", {}).get("run", {}).get("device") for one in done.values()}
    on_cpu = bool(devices & {"cpu", "CPU"})
    lines = ["| Row | Chunk, ms | fps | Against the baseline | Executed MFU |", "|---" * 5 + "|"]
    notes = ["This is a trial on a CPU, and says nothing about a GPU."] * on_cpu

    def add(name: str, ms: float, against: float | None = None, use: float | None = None) -> None:
        cells = [name, f"{ms:.0f}", f"{1000 * CHUNK_FRAMES / ms:.1f}"]
        cells += [f"{against / ms:.2f}x" if against else "-", f"{use:.0%}" if use else "-"]
        lines.append(f"| {' | '.join(cells)} |")

    def add_receipt(name: str, receipt: dict, against: float | None) -> None:
        figures = receipt["figures"]
        add(name, figures["ms"]["chunk"]["p50"], against, figures["mfu"]["dit"]["executed"])

    baseline, decoder = None, done.get("decoder")
    peers = {row: one["median_ms"] for row, one in done.items() if row.startswith("peer-")}
    notes += [f"The peer's DiT: {ms:.0f} ms by `{shlex.join(results[row]['command'])}`." for row, ms in peers.items()]
    if peers and decoder:
        baseline = min(peers.values()) + decoder["diffusers_ms"] / cards
        add("Baseline: the peer's fastest DiT, and diffusers' decoder", baseline, baseline)
        if cards > 1:
            notes.append(
                f"diffusers' decoder ran on one card. The baseline has 1/{cards} of its time, a perfect split."
            )
    for row, name in ENGINE_ROWS.items():
        if one := done.get(row):
            against = None if row in OTHER_WORK else baseline
            add_receipt(name, one["receipt"], against)
            if "held" in one:
                add_receipt(f"{name}, keys held", one["held"], against)
            notes += describe(name, one)
    if decoder:
        add("Our decoder on one card, against diffusers'", decoder["ours_ms"], decoder["diffusers_ms"])
        add("A tiny decoder on one card, against diffusers'", decoder["tiny_ms"], decoder["diffusers_ms"])
    for row, name in PROJECTIONS.items():
        if share := done.get(row):
            add(f"Projection for four cards, {name}", share["projected_ms"])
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
