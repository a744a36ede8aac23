"""Known loads on a GPU, from a child process, so that its CUDA context can come and go."""

import multiprocessing
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection


@dataclass(frozen=True)
class Pattern:
    """f32 GEMMs of `side`³ for `busy_s` of every `period_s`."""

    side: int
    busy_s: float = 1.0
    period_s: float = 1.0


class Load:
    """The context is open, and has run a kernel, when the constructor returns."""

    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pipe, far_end = spawn.Pipe()
        self.process = spawn.Process(target=serve, args=(far_end,), daemon=True)
        self.process.start()
        far_end.close()
        self.pipe.recv()

    def run(self, pattern: Pattern | None) -> None:
        """Returns once the last pattern has stopped. `None` rests."""
        self.pipe.send(pattern)
        self.pipe.recv()

    def close(self) -> None:
        self.process.kill()
        self.process.join()


def serve(pipe: Connection) -> None:
    import torch

    pattern: Pattern | None = None
    while True:
        side = pattern.side if pattern else 4
        matrix = torch.randn(side, side, device="cuda")
        torch.mm(matrix, matrix).cpu()
        pipe.send(None)
        started_s = time.monotonic()
        while pattern and not pipe.poll():
            if (time.monotonic() - started_s) % pattern.period_s < pattern.busy_s:
                torch.mm(matrix, matrix)
                torch.cuda.synchronize()
        pattern = pipe.recv()
