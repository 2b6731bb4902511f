import json

import pytest

from worldreel.tools.bench.receipt import _gpu_busy
from worldreel.tools.bench.trace import read_trace


def event(category, name, start_ms, length_ms, correlation=None):
    times = {"ts": 1000 * start_ms, "dur": 1000 * length_ms}
    return {"ph": "X", "cat": category, "name": name, "args": {"correlation": correlation}} | times


def gpu_chunk(at):
    """Written by hand in the profiler's format. The host is done after 5 ms, and the device works on for 100."""
    stages = ("conditioning", "denoise", "decode", "cache_write")
    return [
        *(event("user_annotation", f"worldreel.{stage}", at + i, 0.9) for i, stage in enumerate(stages)),
        event("gpu_user_annotation", "worldreel.conditioning", at + 2, 50),
        event("cuda_runtime", "cudaGraphLaunch", at + 1.1, 0.1, at + 1),
        event("kernel", "gemm", at + 2, 30, at + 1),
        event("kernel", "attention", at + 22, 20, at + 1),  # overlaps the one before
        event("kernel", "gemm", at + 50, 10, at + 1),
        event("cuda_driver", "cuLaunchKernel", at + 2.1, 0.1, at + 2),
        event("kernel", "conv", at + 60, 20, at + 2),
        event("cuda_runtime", "cudaMemcpyAsync", at + 2.3, 0.1, at + 3),
        event("gpu_memcpy", "Memcpy DtoH", at + 80, 5, at + 3),
        event("cuda_runtime", "cudaStreamSynchronize", at + 2.5, 0.1, at + 4),
        event("cuda_runtime", "cudaGraphLaunch", at + 3.1, 0.1, at + 5),
        event("kernel", "gemm", at + 85, 15, at + 5),
        event("cuda_runtime", "cudaEventSynchronize", at + 4.5, 95, at + 6),  # between stages, as it should be
    ]


@pytest.fixture
def chunks(tmp_path):
    file = tmp_path / "rank0.json"
    file.write_text(json.dumps({"traceEvents": [{"ph": "M", "name": "process_name"}, *gpu_chunk(200), *gpu_chunk(0)]}))
    return read_trace(file)


def test_kernels_count_for_the_stage_that_launched_them(chunks):
    assert len(chunks) == 2
    for chunk in chunks:
        assert chunk["busy_ms"] == {"conditioning": 0, "denoise": 50, "decode": 25, "cache_write": 15}
        assert chunk["host_waits"] == 1
        assert next(iter(chunk["kernels_ms"].items())) == ("denoise: gemm", 40)


def test_mfu_over_busy_time_uses_each_ranks_own_flops(chunks):
    def count(dit, vae):
        return {"dit": {"per_rank": {"0": dit, "1": dit / 2}}, "vae": {"per_rank": {"0": vae, "1": vae}}}

    row = {"nominal": count(52e12, 5e12), "executed": count(26e12, 5e12)}
    row["mfu"] = {"dit": {"peak_tflops": 1000}, "vae": {"peak_tflops": 500}}
    first, second = _gpu_busy([row | {"trace": [chunk, chunk]} for chunk in chunks])
    assert first["dit"] == pytest.approx({"ms": 65, "nominal_mfu": 0.8, "executed_mfu": 0.4})
    assert second["dit"]["executed_mfu"] == pytest.approx(0.2)
    assert first["vae"]["nominal_mfu"] == pytest.approx(0.4)
