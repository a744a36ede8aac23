"""Times PyTorch in the two ways that `joulemux bench` times a kernel."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

MIN_RUNS = 3
MOST_DEVICE_RUNS = 100_000


@dataclass(frozen=True)
class Times:
    """One kernel's seconds, with its weight resident."""

    on_device_s: float
    with_transfers_s: float


class Peer:
    """Make it in a child process: while its CUDA context is open, joulemux does not have the board alone."""

    def __init__(self, on_gpu: bool, duration_s: float) -> None:
        # Imported here, so that a broken PyTorch fails only the steps that need it.
        import torch

        self.torch: Any = torch
        self.on_gpu, self.duration_s, self.device = on_gpu, duration_s, "cuda:0" if on_gpu else "cpu"
        self.name = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name(0) if on_gpu else 'the CPU'}"
        torch.manual_seed(1)
        torch.set_float32_matmul_precision("highest")

    def gemm_int8(self, side: int) -> Times:
        a, b = (self.torch.randint(-128, 128, (side, side), dtype=self.torch.int8) for _ in range(2))
        b = b.to(self.device)
        # joulemux packs its weight once, so PyTorch gets the layout that suits it too.
        layouts = [self.times(partial(self.torch._int_mm, mat2=weight), a) for weight in (b, b.t().contiguous().t())]
        return Times(min(times.on_device_s for times in layouts), min(times.with_transfers_s for times in layouts))

    def gemm_float32(self, side: int) -> Times:
        a, b = self.torch.randn(side, side), self.torch.randn(side, side, device=self.device)
        return self.times(lambda rows: self.torch.mm(rows, b), a)

    def softmax(self, side: int) -> Times:
        return self.times(lambda rows: self.torch.softmax(rows, -1), self.torch.randn(side, side))

    def copy(self, size_bytes: int) -> Times:
        """A copy within the device, and a trip to it and back. Each moves `size_bytes` twice."""
        source = self.torch.randn(size_bytes // 4, device=self.device)
        target, host = self.torch.empty_like(source), source.to("cpu", copy=True)
        return Times(self.mean_s(lambda: target.copy_(source)), self.median_s(lambda: host.copy_(target.copy_(host))))

    def times(self, kernel: Callable[[Any], Any], host_rows: Any) -> Times:
        rows = host_rows.to(self.device, copy=True)
        host_out = kernel(rows).to("cpu", copy=True)
        # A copy to pageable memory returns only when it is done.
        with_transfers_s = self.median_s(lambda: host_out.copy_(kernel(rows.copy_(host_rows))))
        return Times(self.mean_s(lambda: kernel(rows)), with_transfers_s)

    def median_s(self, run: Callable[[], object]) -> float:
        run()
        times_s: list[float] = []
        while len(times_s) < MIN_RUNS or sum(times_s) < self.duration_s:
            times_s.append(wall_s(run, 1))
        return statistics.median(times_s)

    def mean_s(self, run: Callable[[], object]) -> float:
        total_s = self.events_s if self.on_gpu else wall_s
        repeats = min(max(int(self.duration_s / total_s(run, 1)), MIN_RUNS), MOST_DEVICE_RUNS)
        return total_s(run, repeats) / repeats

    def events_s(self, run: Callable[[], object], repeats: int) -> float:
        start, end = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3


def wall_s(run: Callable[[], object], repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        run()
    return time.perf_counter() - started


def time_all(on_gpu: bool, duration_s: float, side: int, copy_bytes: int) -> tuple[str, dict[str, Times]]:
    """PyTorch's name and version, and its times."""
    peer = Peer(on_gpu, duration_s)
    kernels = {"int8": peer.gemm_int8, "float32": peer.gemm_float32, "softmax": peer.softmax}
    return peer.name, {name: kernel(side) for name, kernel in kernels.items()} | {"copy": peer.copy(copy_bytes)}
