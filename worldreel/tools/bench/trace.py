"""What a profiler trace says about each chunk of one rank."""

import json
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PREFIX = "worldreel."
FIRST_STAGE = "conditioning"
ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
HOST_CALLS = ("cuda_runtime", "cuda_driver")
WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize", "cudaMemcpy")
TOP_KERNELS = 12


def busy_ms(events: Iterable[dict[str, Any]]) -> float:
    """The time during which at least one of the events ran."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted((event["ts"], event["ts"] + event["dur"]) for event in events):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total / 1000


def read_trace(file: Path) -> list[dict[str, Any] | None]:
    """For each chunk: GPU-busy time by stage, waits of the host inside stages, and the longest kernels.

    A chunk in which no GPU worked is None.
    """
    events = [event for event in json.loads(file.read_bytes())["traceEvents"] if event.get("ph") == "X"]
    ranges = [event for event in events if event.get("cat") == "user_annotation" and event["name"].startswith(PREFIX)]
    ranges.sort(key=lambda event: event["ts"])
    starts = [event["ts"] for event in ranges]

    # The device runs behind the host, so a kernel belongs to the stage that launched it, not the one it overlaps.
    launched = defaultdict(list)
    for event in events:
        if event.get("cat") in ON_DEVICE:
            launched[event["args"]["correlation"]].append(event)
    calls = defaultdict(list)
    for event in events:
        index = bisect_right(starts, event["ts"]) - 1
        if event.get("cat") in HOST_CALLS and index >= 0 and event["ts"] <= starts[index] + ranges[index]["dur"]:
            calls[index].append(event)

    chunks: list[dict[str, Any]] = []
    for index, stage_range in enumerate(ranges):
        stage = stage_range["name"].removeprefix(PREFIX).split()[0]  # each latent frame's decode has its number
        if stage == FIRST_STAGE:
            chunks.append({"busy_ms": {}, "host_waits": 0, "kernels_ms": Counter()})
        work = [event for call in calls[index] for event in launched.pop(call["args"].get("correlation"), ())]
        chunks[-1]["busy_ms"][stage] = chunks[-1]["busy_ms"].get(stage, 0) + busy_ms(work)
        chunks[-1]["host_waits"] += sum(call["name"] in WAITS for call in calls[index])
        for event in work:
            chunks[-1]["kernels_ms"][f"{stage}: {event['name'][:100]}"] += event["dur"] / 1000
    return [
        chunk | {"kernels_ms": dict(chunk["kernels_ms"].most_common(TOP_KERNELS))} if chunk["kernels_ms"] else None
        for chunk in chunks
    ]
