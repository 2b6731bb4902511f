"""What torch.cuda and torch.distributed would say and do, if the card were there. This process is rank 0."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from rehearsal.allocator import Pool
from rehearsal.gpu import Gpu
from rehearsal.tape import Entry, Launch, Wait, check_capture
from worldreel.engine.ledger.peaks import Card

SHARED_MEMORY_KIB = {(8, 0): 163, (8, 9): 99, (9, 0): 227, (12, 0): 99}  # the most that one block may have


def properties(card: Card) -> SimpleNamespace:
    """The rest are an H100's, and only steer the compiler's choice of block sizes."""
    return SimpleNamespace(
        name=f"NVIDIA {card.name}",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=int(card.memory_gib * 2**30),
        shared_memory_per_block_optin=1024 * SHARED_MEMORY_KIB[card.capability],
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        L2_cache_size=50 * 2**20,
        gcnArchName="",
    )


def replace(owner: object, **attributes: Any) -> None:
    """For the rest of this process. A name that has gone is an error, not a new attribute."""
    for name, value in attributes.items():
        getattr(owner, name)
        setattr(owner, name, value)


def returning(value: Any) -> Any:
    return lambda *args, **kwargs: value


class HostGenerator(torch.Generator):
    def __new__(cls, device: Any = None) -> "HostGenerator":
        return super().__new__(cls)


def swap_tensors(first: Tensor, second: Tensor) -> None:
    """How `Module.to` moves a fake parameter. Torch's own refuses, since fake tensors have weak references."""
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def pretend_cuda(gpu: Gpu, cards: int) -> None:
    described = properties(gpu.card)
    event = SimpleNamespace(record=returning(None), synchronize=returning(None), elapsed_time=returning(1.0))

    class Graph:
        tape: list[Entry]

        def replay(self) -> None:
            gpu.tape += self.tape

    def new_pool(*args: Any) -> Pool:
        gpu.other_pools.append(Pool())
        return gpu.other_pools[-1]

    class Lane:
        def __init__(self, *args: Any) -> None:
            self.pool = new_pool()

    @contextmanager
    def use(lane: Lane | None) -> Iterator[None]:
        outer, gpu.pool = gpu.pool, lane.pool if lane else gpu.pool
        yield
        gpu.pool = outer

    @contextmanager
    def record(graph: Graph, pool: Pool, **options: Any) -> Iterator[None]:
        gpu.main_pool.empty_cache()
        outer, graph.tape = gpu.tape, []
        gpu.tape, gpu.pool = graph.tape, pool
        yield
        gpu.tape, gpu.pool = outer, gpu.main_pool
        check_capture(graph.tape)

    replace(
        torch.cuda,
        device_count=returning(cards),
        current_device=returning(0),
        set_device=returning(None),
        _exchange_device=returning(0),
        _maybe_exchange_device=returning(0),
        synchronize=returning(None),
        get_device_properties=returning(described),
        get_device_capability=returning(gpu.card.capability),
        get_device_name=returning(described.name),
        mem_get_info=lambda *args: (gpu.card.free_bytes - gpu.needed, described.total_memory),
        empty_cache=gpu.main_pool.empty_cache,
        Event=returning(event),
        CUDAGraph=Graph,
        graph_pool_handle=new_pool,
        Stream=Lane,
        stream=use,
        graph=record,
    )
    replace(torch, Generator=HostGenerator)
    replace(torch.utils, swap_tensors=swap_tensors)
    replace(Tensor, pin_memory=lambda tensor: tensor)
    replace(FakeTensor, numpy=lambda tensor: np.zeros(tensor.shape, str(tensor.dtype).removeprefix("torch.")))
    replace(F, scaled_dot_product_attention=fused_attention)


def fused_attention(q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None) -> Tensor:
    """Torch asks the driver which kernel to use. With no answer it would spell out the whole matrix of scores."""
    if q.dtype == torch.float32:
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, False)[0]
    return torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, attn_mask, False)[0]


def pretend_peers(gpu: Gpu, ranks: int) -> None:
    def all_to_all_single(
        received: Tensor, sent: Tensor, _: object, rows: list[int] | None, async_op: bool
    ) -> SimpleNamespace | None:
        if not (sent.is_cuda and received.is_cuda and sent.is_contiguous() and received.is_contiguous()):
            raise ValueError("NCCL takes only contiguous tensors on the card")
        crossing = sent.nbytes if rows else sent.nbytes * (ranks - 1) // ranks  # halos have no row for this rank
        launch = Launch("all_to_all", "exchange", crossing)
        gpu.tape += [launch] if async_op else [launch, Wait(launch)]
        return SimpleNamespace(wait=lambda: gpu.tape.append(Wait(launch))) if async_op else None

    replace(
        dist,
        FileStore=returning(SimpleNamespace(set=returning(None), wait=returning(None))),
        init_process_group=returning(None),
        all_to_all_single=all_to_all_single,
    )
