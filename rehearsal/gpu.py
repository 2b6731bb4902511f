"""A card that is not there. Its tensors have shapes and no values, and it notes every launch and allocation."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode

from rehearsal.allocator import Block, Pool
from rehearsal.operators import launches, on_card, reads_on_host
from rehearsal.shortcuts import Layout, describe, view
from rehearsal.tape import Entry, HostRead, Launch, Stage
from worldreel.engine.ledger.peaks import Card

aten = torch.ops.aten
Allocation = tuple[Hashable, int | None]  # a storage's name, with its size when it is made and None when it is freed


class Call(NamedTuple):
    """What one call of a function did to the card."""

    tape: list[Entry]
    temporaries: list[Allocation]
    result: Layout


class Gpu(FakeTensorMode):
    def __init__(self, card: Card) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.card, self.cache_enabled = card, False  # `_answers` is quicker
        self.tape: list[Entry] = []
        self.pool = self.main_pool = Pool()  # graphs and side streams have their own
        self.other_pools: list[Pool] = []
        self.peak = 0
        self._held: dict[Hashable, tuple[Pool, Block]] = {}
        self._journal: list[Allocation] = []
        self._answers: dict[Hashable, tuple[Layout, list[Launch]]] = {}
        self._inside = False  # of an operator, whose shape function may call others

    def may_turn_const(self, t: Tensor) -> bool:
        return False  # a constant would be computed on the real device

    @property
    def needed(self) -> int:
        """What the allocator could not give back to the driver now."""
        return self.main_pool.reserved - self.main_pool.idle + sum(pool.reserved for pool in self.other_pools)

    def dispatch(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler" and isinstance(args[0], str) and args[0].startswith("worldreel."):
            self.tape.append(Stage(args[0].removeprefix("worldreel.").split()[0]))
        if self._inside or func.namespace in ("prim", "profiler"):
            return super().dispatch(func, types, args, kwargs)
        if reads_on_host(func, args, kwargs):
            self.tape.append(HostRead(str(func)))
        if func is aten._local_scalar_dense.default:  # there are no values, so nothing may be concluded from this one
            return True if args[0].dtype == torch.bool else 0
        if (func.is_view or func is aten._unsafe_view.default) and self.is_our_fake(args[0]):
            return view(self, func, args, kwargs)
        inputs: list[Tensor] = []
        question = func, describe(args, inputs), describe(tuple(kwargs.items()), inputs)
        if answer := self._answers.get(question):
            result, launched = answer[0].make(self, inputs), answer[1]
        else:
            result = self._work_out(func, types, args, kwargs)
            launched = launches(func, args, kwargs, result)
            if isinstance(result, FakeTensor) and all(map(self.is_our_fake, inputs)):
                self._answers[question] = Layout.of(result, inputs), launched
        self.tape += launched
        for output in on_card(result):
            storage = output.untyped_storage()
            if storage._cdata not in self._held:
                self._note(storage._cdata, storage.nbytes())
                weakref.finalize(storage, self._note, storage._cdata, None)
        return result

    def _work_out(self, func: Any, types: Sequence[type], args: Any, kwargs: Any) -> Any:
        self._inside = True
        try:
            if func is aten._scaled_mm.out:  # only its twin has a shape function, which also checks the arguments
                super().dispatch(aten._scaled_mm.default, types, args, {k: v for k, v in kwargs.items() if k != "out"})
                return kwargs["out"]
            result: Any = super().dispatch(func, types, args, kwargs)
            if func is aten.convolution.default and args[0].is_cuda and 1 in (args[0].stride(1), args[1].stride(1)):
                layout = torch.channels_last if result.ndim == 4 else torch.channels_last_3d  # as cuDNN answers
                with self:
                    return torch.empty(result.shape, dtype=result.dtype, device=result.device, memory_format=layout)
            return result
        finally:
            self._inside = False

    def _note(self, name: Hashable, size: int | None) -> None:
        self._journal.append((name, size))
        if size is None:
            pool, block = self._held.pop(name)
            pool.give_back(block)
        else:
            self._held[name] = self.pool, self.pool.take(size)
            self.peak = max(self.peak, self.needed)

    def remember(self, function: Callable[..., Tensor], key: Callable[..., Hashable]) -> Callable[..., Tensor]:
        """Run a function once for each key, and from then on only repeat its launches and allocations."""
        known: dict[Hashable, Call] = {}

        def call(*args: Any) -> Tensor:
            if key(*args) in known:
                return self._repeat(known[key(*args)])
            start, self._journal = len(self.tape), []
            result = function(*args)
            known[key(*args)] = Call(self.tape[start:], self._temporaries(), Layout.of(result, []))  # type: ignore[arg-type]
            return result

        return call

    def _temporaries(self) -> list[Allocation]:
        """The journal without what is still held, such as a result or a buffer that is made only once."""
        last_mention = {name: index for index, (name, _) in enumerate(self._journal)}
        lasting = {index for name, index in last_mention.items() if name in self._held}
        return [step for index, step in enumerate(self._journal) if index not in lasting]

    def _repeat(self, call: Call) -> Tensor:
        self.tape += call.tape
        for original, size in call.temporaries:
            name = "repeat of", original  # a live tensor may have the original's address by now
            if size is not None or name in self._held:  # the first call may have freed something older than itself
                self._note(name, size)
        layout = call.result
        return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=layout.device)
