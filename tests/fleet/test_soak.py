"""One round of the soak that benchmarks/fleet_soak.py runs at length."""

import pytest

from tests.fleet.replicas import Fleet
from tests.fleet.soak import Soak


@pytest.mark.timeout(900)
@pytest.mark.long
def test_three_replicas_lose_nothing_through_every_fault(tmp_path, services):
    with Fleet(tmp_path, *services, 3) as fleet:
        soak = Soak(fleet, players=2)
        soak.run(rounds=1)
    assert soak.players[0].resumes >= 3  # it was killed, frozen and rolled
