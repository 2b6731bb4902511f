"""The two models that the rehearsal's figures rest on. The rehearsal itself is `make rehearse`."""

import pytest

from rehearsal.allocator import MIB, Pool
from rehearsal.tape import HostRead, Launch, Wait, check_capture, play
from worldreel.engine.ledger.cost import LAUNCH_MS
from worldreel.engine.ledger.peaks import CARDS


def test_a_lasting_tensor_strands_the_segment_that_it_was_cut_from():
    pool = Pool()
    pool.give_back(pool.take(100 * MIB))
    assert pool.reserved == pool.idle == 100 * MIB
    first, second = pool.take(30 * MIB), pool.take(30 * MIB)
    pool.give_back(first)
    pool.take(50 * MIB)  # 70 are free, but in two pieces
    pool.empty_cache()
    assert pool.reserved == 150 * MIB
    pool.give_back(second)
    pool.empty_cache()
    assert pool.reserved == 50 * MIB


@pytest.mark.parametrize(("overlapped", "waited"), [(False, 2.015), (True, 1.015 - LAUNCH_MS)])
def test_an_exchange_costs_only_the_time_that_kernels_wait_for_it(overlapped, waited):
    exchange, matmul = Launch("send", "exchange", 600_000_000), Launch("mm", "linear", 0, 650 * 10**9, "bf16", 1170)
    tape = [exchange, matmul, Wait(exchange)] if overlapped else [exchange, Wait(exchange), matmul]
    assert [total.ms for total in play(tape, CARDS["h100"]).values()] == pytest.approx([waited, 1 + LAUNCH_MS])


def test_a_capture_may_not_read_on_the_host_or_leave_an_exchange_open():
    exchange = Launch("send", "exchange", 1)
    check_capture([exchange, Wait(exchange)])
    with pytest.raises(RuntimeError, match="nothing has waited for"):
        check_capture([exchange])
    with pytest.raises(RuntimeError, match="item reads a value on the host"):
        check_capture([exchange, Wait(exchange), HostRead("item")])
