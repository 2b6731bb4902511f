"""Only a GPU warms up, so these ranks are sockets that send what a rank would send."""

import socket

import pytest

from tests.harness import QUICK
from worldreel.engine.checkpoints.find import find_model
from worldreel.engine.config import EngineConfig
from worldreel.engine.driver.supervisor import Ranks
from worldreel.engine.errors import RankError
from worldreel.engine.link.channel import dealer
from worldreel.engine.link.messages import Hello, Pulse

SECRET = "the same on every machine"


def test_a_hang_in_the_warm_up_is_noticed_soon_and_names_what_to_try():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    config = EngineConfig(model=str(QUICK), ranks=2, rank_address=address, rank_secret=SECRET, hang_timeout=0.05)
    ranks = Ranks(config, find_model(config))
    with dealer("0", SECRET) as first, dealer("1", SECRET) as second:
        for rank in (first, second):
            rank.connect(f"tcp://{address}")
            rank.send_string(Hello(ranks=2).model_dump_json())
            rank.send_string(Pulse(progress=5).model_dump_json())
        try:
            with pytest.raises(RankError, match=r"in the warm-up, every rank has waited.*--no-overlap.*--eager"):
                ranks.load()
        finally:
            ranks.stop()
