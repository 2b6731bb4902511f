"""The Prometheus series. Those about chunks come from ledger rows, and every label has a fixed set of values."""

from collections.abc import Callable
from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from worldreel.engine.driver.manager import Manager
from worldreel.engine.ledger.report import STAGES, TOTAL
from worldreel.engine.ledger.rows import Row
from worldreel.server.schedule.queue import Queue
from worldreel.server.schedule.real_time import RealTime

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.375, 0.5, 0.625, 0.75, 1, 1.5, 2, 3, 5, 10, 30, 120)
Kind = Literal["clip", "stream"]
KINDS, OUTCOMES = ("clip", "stream"), ("completed", "cancelled", "failed")


class Metrics:
    def __init__(self, manager: Manager, queue: Queue, real_time: RealTime, request_bytes: Callable[[], int]) -> None:
        disable_created_metrics()
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="worldreel", registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"worldreel_{name}", text, labels, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"worldreel_{name}", text, labels, registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(f"worldreel_{name}_seconds", text, labels, registry=registry, buckets=SECONDS)

        slots = manager.slots
        gauge("ready", "1 while the ranks can work.").set_function(lambda: queue.ready)
        gauge("slots", "Clips and streams that can run at once.").set_function(lambda: slots.count or 0)
        gauge("queue_limit", "Requests that may wait.").set(queue.max_queue)
        gauge("requests_running", "Clips and streams that hold a slot.").set_function(lambda: len(slots.holders))
        gauge("requests_waiting", "Clips and streams in the queue.").set_function(lambda: queue.share)
        gauge("demand", "The work that runs or waits here, in replicas.").set_function(
            lambda: (len(slots.holders) + queue.share) / real_time.room
        )
        gauge("request_memory_bytes", "Held for requests that arrive or wait.").set_function(request_bytes)
        self.watchers = gauge("watchers", "Connections that watch a live stream.")
        self.requests = counter("requests", "Accepted clips and streams that have ended.", "kind", "outcome")
        self.responses = counter("http_responses", "HTTP responses.", "status")
        self.rank_restarts = counter("rank_restarts", "Times the group of ranks was replaced.")
        self.clip_retries = counter("clip_retries", "Clips that went on after a rank fault.")
        self.missed_deadlines = counter("missed_deadlines", "Live chunks made after their viewer ran out of frames.")
        self.first_frame = seconds("time_to_first_frame", "From a request's arrival to its first frames.", "kind")
        self.key_to_frame = seconds("key_to_frame", "From an event's arrival until it is sent or shown.", "until")
        self._restores = counter("restores", "Clips and streams rebuilt from their walks.", "kind")
        self._restoring = counter("restore_seconds", "The ranks' time in restores.")
        self._chunks = counter("chunks", "Chunks made.", "kind")
        self._frames = counter("frames", "Video frames made.")
        self._flops = counter("flops", "FLOPs over all ranks.", "stage", "count")
        self._chunk_flops = gauge("chunk_flops", "The latest chunk's FLOPs over all ranks.", "stage", "count")
        self._chunk_mfu = gauge("chunk_mfu", "The latest chunk's share of a known peak.", "stage", "count", "peak")
        self._kv_length = gauge("chunk_kv_length", "The KV cache's length at the latest chunk.")
        self._stages = seconds("stage", "A chunk's time in each stage.", "stage")
        self._interval = seconds("delivery_interval", "Time between two deliveries to one client.")
        self._memory = gauge(
            "device_memory_bytes", "A rank's reserved GPU memory, or resident memory on a CPU.", "rank"
        )
        for kind in KINDS:  # a counter that first appears at 1 has no visible increase
            self._chunks.labels(kind)
            self._restores.labels(kind)
            for outcome in OUTCOMES:
                self.requests.labels(kind, outcome)
        manager.on_fault = self.rank_restarts.inc

    def observe_chunk(self, row: Row, kind: Kind) -> None:
        self._chunks.labels(kind).inc()
        self._frames.inc(row.frames)
        if row.restore is not None:
            self._restores.labels(kind).inc()
            self._restoring.inc(row.restore["ms"] / 1000)
        if row.recalled:  # only decoded, so it says nothing of what a chunk costs
            return
        self._kv_length.set(row.kv_length)
        for count, parts in (("nominal", row.nominal), ("executed", row.executed)):
            for stage, flops in parts.items():
                self._chunk_flops.labels(stage, count).set(flops[TOTAL])
                self._flops.labels(stage, count).inc(flops[TOTAL])
            for stage, mfu in row.mfu.items():
                if mfu[count] is not None:
                    self._chunk_mfu.labels(stage, count, mfu["peak"]).set(mfu[count])
        for stage in set(STAGES) - {"encode_ms"}:
            if (ms := getattr(row, stage)) is not None:
                self._stages.labels(stage.removesuffix("_ms")).observe(ms / 1000)
        for rank, facts in enumerate(row.ranks):
            self._memory.labels(rank).set(facts["memory_bytes"])

    def observe_delivery(self, row: Row, kind: Kind) -> None:
        assert row.sent_s is not None and row.encode_ms is not None
        self._stages.labels("encode").observe(row.encode_ms / 1000)
        if row.delivery_interval_ms is None:
            self.first_frame.labels(kind).observe(row.sent_s)
        else:
            self._interval.observe(row.delivery_interval_ms / 1000)
