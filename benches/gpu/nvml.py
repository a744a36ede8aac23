"""Reads a board straight from NVML, with no code of joulemux."""

import ctypes
import time
import uuid
from dataclasses import dataclass

LONGEST_TICK_S = 1.0
SM_CLOCK = 1
MOST_PROCESSES = 64
PROCESS_BYTES = 24


@dataclass(frozen=True)
class Tick:
    joules: float
    time_s: float

    def watts_since(self, earlier: "Tick") -> float:
        return (self.joules - earlier.joules) / (self.time_s - earlier.time_s)


class Counter:
    """The counter of the board that CUDA numbers 0. NVML may number it otherwise."""

    def __init__(self) -> None:
        cuda, device, identifier = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
        call(cuda, "cuInit", 0)
        call(cuda, "cuDeviceGet", ctypes.byref(device), 0)
        call(cuda, "cuDeviceGetUuid", identifier, device)
        self.nvml, self.board = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        call(self.nvml, "nvmlInit_v2")
        name = f"GPU-{uuid.UUID(bytes=identifier.raw)}".encode()
        call(self.nvml, "nvmlDeviceGetHandleByUUID", name, ctypes.byref(self.board))

    def next_tick(self) -> Tick:
        """The counter moves in steps, so a window starts and ends just after one."""
        before_mj, deadline = self.read_mj(), time.monotonic() + LONGEST_TICK_S
        while (now_mj := self.read_mj()) == before_mj:
            if time.monotonic() > deadline:
                raise RuntimeError("NVML's energy counter stands still")
            time.sleep(0.001)
        return Tick(now_mj / 1e3, time.monotonic())

    def read_mj(self) -> int:
        energy_mj = ctypes.c_ulonglong()
        call(self.nvml, "nvmlDeviceGetTotalEnergyConsumption", self.board, ctypes.byref(energy_mj))
        return energy_mj.value

    def mean_w(self, window_s: float, reads_per_s: float = 0) -> float:
        """The counter's slope, while it is also read at this rate."""
        start = self.next_tick()
        while (left_s := start.time_s + window_s - time.monotonic()) > 0:
            time.sleep(min(left_s, 1 / reads_per_s) if reads_per_s else left_s)
            self.read_mj()
        return self.next_tick().watts_since(start)

    def power_w(self) -> float:
        """The board's own reading, which is a mean over the last second on most boards."""
        return self.number("nvmlDeviceGetPowerUsage") / 1e3

    def clock_mhz(self) -> int:
        return self.number("nvmlDeviceGetClockInfo", SM_CLOCK)

    def process_count(self) -> int:
        count, processes = ctypes.c_uint(MOST_PROCESSES), ctypes.create_string_buffer(MOST_PROCESSES * PROCESS_BYTES)
        call(self.nvml, "nvmlDeviceGetComputeRunningProcesses_v3", self.board, ctypes.byref(count), processes)
        return count.value

    def number(self, function: str, *arguments: int) -> int:
        value = ctypes.c_uint()
        call(self.nvml, function, self.board, *arguments, ctypes.byref(value))
        return value.value


def call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := library[function](*arguments):
        raise RuntimeError(f"{function} gave error {status}")
