"""How a rank takes its device and meets the others."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from worldreel.engine.config import EngineConfig
from worldreel.engine.cores import usable_cores
from worldreel.engine.device.cards import unusable_cards
from worldreel.engine.device.group import Group
from worldreel.engine.errors import InputError
from worldreel.engine.link.messages import Load

PATIENCE = timedelta(hours=1)  # ranks download and load at different speeds; the supervisor is what notices a hang
CONNECT_S = 180
LINK_ADVICE = (
    "Across machines, name their network in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME. "
    "On GPUs, run again with NCCL_DEBUG=INFO; in a container, raise --shm-size; "
    "NCCL_P2P_DISABLE=1 tells whether the links between the cards are at fault."
)


def limit_threads(most: int) -> None:
    """A number that the operator has chosen stays."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), most)))


def take_device(config: EngineConfig, local_rank: int, local_ranks: int) -> torch.device:
    limit_threads(min(torch.get_num_threads(), usable_cores()) // local_ranks)
    if config.device != "cpu" and not torch.cuda.is_available() and (reason := unusable_cards()):
        raise InputError(f"{reason}. Fix that, or choose --device cpu", "device")
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        if local_ranks > 1 and hasattr(os, "SCHED_BATCH"):
            # With more ranks than cores, gloo's I/O thread would preempt the thread whose lock it then spins on.
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        return torch.device("cpu")
    shared = ":" in config.device
    device = torch.device(config.device if shared else f"cuda:{local_rank}")
    if (device.index if shared else local_ranks - 1) >= (found := torch.cuda.device_count()):
        raise InputError(f"{local_ranks} ranks on {config.device} need more than the {found} GPUs here", "device")
    # NVLink multicast only serves reductions, which we never run, and NCCL does not start where it is broken.
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    # Registering a graph's buffers with NCCL reads illegal memory when the operator has set expandable_segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if shared and local_ranks > 1:  # NCCL refuses two ranks on a card, unless each claims to be another host
        os.environ.update(NCCL_HOSTID=f"rank{local_rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        os.environ.update(NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1")
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.deterministic = True
    return device


@contextmanager
def or_exit(seconds: float, message: str) -> Iterator[None]:
    """End the process if the block takes longer. Nothing gentler interrupts a library that is stuck."""

    def give_up() -> None:
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def join_group(load: Load, device: torch.device) -> Group:
    """Returns after a first exchange, which is when NCCL makes its connections and takes its memory."""
    rank, size = int(os.environ["RANK"]), load.config.ranks
    if load.store is not None:
        store: dist.Store = dist.FileStore(str(load.store), size)
    else:  # torchrun's store outlives a group, so each group gets its own corner of it
        store = dist.PrefixStore(
            load.group_id, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        )
    store.set(f"rank {rank} is here", "")
    store.wait([f"rank {other} is here" for other in range(size)], PATIENCE)

    cuda, group = device.type == "cuda", Group(rank, size)
    stuck = f"All ranks are here, but rank {rank} could not connect to the others in {CONNECT_S} s. {LINK_ADVICE}"
    with or_exit(CONNECT_S, stuck):
        dist.init_process_group(
            "nccl" if cuda else "gloo", None, PATIENCE, size, rank, store, device_id=device if cuda else None
        )
        group.gather(torch.zeros(1, device=device)).tolist()  # reading waits for the device
    return group
