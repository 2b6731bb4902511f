"""Inductor and Triton, building for the card as they would beside it. Only the launches are taken over."""

from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
import torch._dynamo
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensor
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rehearsal.cuda import properties, replace, returning
from rehearsal.gpu import Gpu
from rehearsal.operators import footprint, on_card
from rehearsal.tape import Launch
from rehearsal.traffic import Pointer, kernel_traffic


class Compilers:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.kernels: set[str] = set()  # the hashes of all that were built
        major, minor = gpu.card.capability
        self._pretend_driver(10 * major + minor)
        self._take_inductors_launches()
        self._take_our_launches()

    @property
    def functions(self) -> int:
        """How many graphs torch.compile has made."""
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    def _built(self, kernel: Any) -> None:
        if kernel.metadata.shared > properties(self.gpu.card).shared_memory_per_block_optin:
            raise RuntimeError(f"{kernel.name} needs {kernel.metadata.shared} bytes of shared memory, too many here")
        self.kernels.add(kernel.hash)

    def _pretend_driver(self, capability: int) -> None:
        target, described = GPUTarget("cuda", capability, 32), properties(self.gpu.card)
        driver = {"get_current_target": target, "get_current_device": 0, "get_current_stream": 0}
        triton.runtime.driver.set_active(SimpleNamespace(**{name: returning(value) for name, value in driver.items()}))
        replace(triton_helpers, set_driver_to_gpu=returning(None))
        replace(torch.utils._triton, has_triton=returning(True))
        replace(CudaInterface.Worker, get_device_properties=returning(described))
        replace(
            CudaInterface,
            get_device_properties=returning(described),
            get_compute_capability=returning(capability),
            is_bf16_supported=returning(True),
            current_device=returning(0),
            set_device=returning(None),
        )

    def _take_inductors_launches(self) -> None:
        """The program that Inductor writes is run as it is, with its own buffers, on fake tensors."""
        config.compile_threads, config.use_static_cuda_launcher = 1, False
        torch._dynamo.config.error_on_recompile = True  # one graph must serve every block and size
        config.fx_graph_cache = False  # lowering is what is being checked
        config.benchmark_kernel = True  # which has each kernel state how many bytes it moves

        def build(kernel: CachingAutotuner, **options: Any) -> None:
            self._built(kernel._precompile_config(kernel.configs[0]).kernel)  # the others only differ in block size

        def launch(kernel: CachingAutotuner, *args: Any, **options: Any) -> None:
            stated = kernel.inductor_meta.get("kernel_num_gb")
            traffic = int(stated * 1e9) if stated else sum(map(footprint, on_card(args)))
            self.gpu.tape.append(Launch(kernel.fn.__name__, "pass", traffic))

        def empty(size: tuple, stride: tuple, dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(size, stride, dtype=dtype, device="cuda:0")

        def reinterpret(tensor: torch.Tensor, size: tuple, stride: tuple, offset: int = 0) -> torch.Tensor:
            return tensor.as_strided(size, stride, tensor.storage_offset() + offset)

        replace(CachingAutotuner, precompile=build, run=launch)
        replace(torch._C._dynamo.guards, _empty_strided_cuda=empty, _reinterpret_tensor=reinterpret)
        replace(torch._C, _cuda_getCurrentRawStream=returning(0))
        replace(FakeTensor, data_ptr=lambda tensor: 512 + tensor.storage_offset() * tensor.element_size())

    def _take_our_launches(self) -> None:
        build, measure = JITFunction.run, cache(kernel_traffic)

        def launch(kernel: JITFunction, *args: Any, grid: tuple | Callable, warmup: bool, **options: Any) -> None:
            self._built(build(kernel, *args, grid=grid, warmup=True, **options))
            named = dict(zip(kernel.arg_names, args, strict=False)) | options
            if any(isinstance(value, torch.Tensor) and not value.is_cuda for value in named.values()):
                raise ValueError(f"{kernel.__name__} was given a tensor on the host")
            described = tuple(
                (name, Pointer(value.dtype, footprint(value)) if isinstance(value, torch.Tensor) else value)
                for name, value in named.items()
                if name in kernel.arg_names
            )
            traffic = partial(measure, kernel.fn, tuple(grid(named) if callable(grid) else grid), described)
            self.gpu.tape.append(Launch(kernel.__name__, "pass", traffic))

        replace(JITFunction, run=launch)
