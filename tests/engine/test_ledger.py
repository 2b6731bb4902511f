import json
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import GOLDEN, QUICK
from tests.in_process import CONFIG, Case, Rollout, library_formulas
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.errors import InputError
from worldreel.engine.kernels import Kernels, cpu
from worldreel.engine.ledger import flops, vae_layout
from worldreel.engine.ledger.memory import plan_memory
from worldreel.engine.ledger.report import steady_report
from worldreel.engine.ledger.rows import Run, complete_row, start_row
from worldreel.engine.ledger.store import FILE, Ledger
from worldreel.engine.link.messages import Done, Ready, Work
from worldreel.engine.shapes import Size

REFERENCE = json.loads((GOLDEN / "reference-ledger.json").read_text())
FULL = Size(832, 480)
aten = torch.ops.aten


@pytest.mark.parametrize("library", ["mkl", "onednn", None])
def test_executed_flops_are_what_torch_counts(library, monkeypatch):
    tuned = library is not None
    if tuned and not torch.backends.mkl.is_available():
        pytest.skip("these libraries are chosen only on x86")
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", tuned)
    monkeypatch.setattr(cpu, "ONEDNN_HEAD_DIM", 1)
    monkeypatch.setattr(vae_layout, "WINOGRAD_CHANNELS", 8)  # some of the quick model's layers
    runtime = Case("path").runtime(
        cpu.cpu_kernels(CONFIG, False, library) if tuned else Kernels(fold_text=False), model=QUICK
    )
    Rollout(runtime, size="48x16", actions="i").step()  # transforms the weights, once
    runtime.close(0)
    rollout = Rollout(runtime, size="48x16", actions="w*7,a,d,l*3")
    for chunk in range(11):
        if chunk not in (0, 2, 6, 10):  # the first, mixed moves, a window that rolls, and no more encoding
            rollout.step()
            continue
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=library_formulas()) as counter:
            rollout.step()
        counts = {module: sum(by_op.values()) for module, by_op in counter.get_flop_counts().items()}
        ours = flops.executed(runtime.spec, Size(48, 16), 1, chunk, rollout.decoded.work, True, cpu=tuned)
        assert counts["Global"] - counts.get("Umt5", 0) == sum(n.flops_per_chunk_all_ranks for n in ours.values())
        post_quant = 3 * 12 * vae_layout.post_quant(runtime.spec.vae).flops
        assert counts["Decoder"] + post_quant == ours["vae"].flops_per_chunk_all_ranks
        if not tuned:  # then each family is one operator
            by_op = Counter(counter.get_flop_counts()["Global"])
            by_op.subtract(counter.get_flop_counts().get("Umt5", {}))
            for op, family in ((aten.addmm, "linear"), (aten.bmm, "attention"), (aten.convolution, "conv")):
                named = (n for part in ours.values() for name, n in part.by_family.items() if name.endswith(family))
                assert by_op[op] == sum(named)


def test_the_memory_plan_matches_what_a_stream_holds():
    runtime = Case("path").runtime(Kernels(fold_text=False))
    Rollout(runtime).step()
    held = sum(tensor.nbytes for tensor in runtime.slots[0]._home.values())
    plan = plan_memory(runtime.spec, CONFIG, Size(96, 64), cuda=False)
    assert plan.stream == pytest.approx(held, rel=0.05)
    modules = runtime.forward.dit, runtime.pictures.vae
    assert plan.weights == pytest.approx(sum(p.nbytes for m in modules for p in m.parameters()), rel=0.05)


def run_on(device_name, **options):
    config = EngineConfig(model="random:14b", ranks=4, **options)
    ready = Ready(
        device="cuda", device_name=device_name, attention="cudnn", slots=1, load_s=0, warm_up_s=0, torch_version=""
    )
    return Run(config, find_model(config), ready)


def reference_row(run, chunk=12):
    """A row with the reference system's times."""
    times = {"conditioning": 0, "denoise": REFERENCE["dit"]["wall_ms"] - 100, "decode": REFERENCE["vae"]["decode_ms"]}
    work = Work(camera_frames=3, encoded_frames=0, text_rows=512, new_prompt=False)
    row = start_row(run, "session", chunk, FULL, run.spec.preset, work, times)
    complete_row(row, run, [Done(times=times | {"cache_write": 100})] * 4)
    row.delivery_interval_ms = REFERENCE["end_to_end"]["delivery_interval_ms"]
    return row


def test_the_references_times_give_the_references_report():
    run = run_on("NVIDIA H200")
    row = reference_row(run)
    report = steady_report(run.describe(), [vars(row)])
    assert REFERENCE.keys() <= report.keys()
    unmeasured = {"elementwise_output_elements", "gpu_busy_ms_median", "mfu_over_gpu_busy"}
    for part in ("peaks", "dit", "vae", "end_to_end"):
        for key in REFERENCE[part].keys() - {"note"}:
            assert report[part][key] == (None if key in unmeasured else pytest.approx(REFERENCE[part][key], rel=1e-12))
    assert report["dit"]["executed"]["flops_per_chunk_all_ranks"] == 1_142_347_235_328_000
    assert row.mfu["dit"]["nominal"] == pytest.approx(REFERENCE["dit"]["mfu_bf16_dense"])
    assert row.mfu["dit"]["executed"] == pytest.approx(0.426, abs=1e-3)
    assert row.mfu["vae"]["nominal"] == pytest.approx(REFERENCE["vae"]["mfu_tf32_dense"])


def test_each_mfu_has_a_known_peak_or_is_null():
    assert reference_row(run_on("NVIDIA T4")).mfu["dit"]["nominal"] is None
    assert reference_row(run_on("NVIDIA T4", peak_tflops=756)).mfu["dit"]["peak_tflops"] == 756
    assert reference_row(run_on("NVIDIA H200", precision="fast")).mfu["dit"]["peak_tflops"] == 1979


def test_a_run_without_a_steady_chunk_reports_nulls():
    run = run_on("NVIDIA H200")
    report = steady_report(run.describe(), [vars(reference_row(run, chunk=4))])
    assert (report["steady_kv"], report["dit"]["wall_ms"], report["end_to_end"]["fps"]) == (None, None, None)


def test_the_store_keeps_the_latest_rows_and_refuses_a_later_format(tmp_path):
    run = run_on("NVIDIA H200")
    with closing(Ledger(tmp_path, keep_rows=3)) as ledger:
        ledger.add_run(run)
        for chunk in range(5):
            ledger.put(row := reference_row(run, chunk))
        row.sent_s = 7
        ledger.put(row)
    with closing(Ledger(tmp_path)) as ledger:
        assert ledger.run()["id"] == run.id
        assert [(row["chunk"], row["sent_s"]) for row in ledger.session_rows("session")] == [
            (2, None),
            (3, None),
            (4, 7),
        ]
    with closing(sqlite3.connect(tmp_path / FILE)) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="later Worldreel"):
        Ledger(tmp_path)
