"""Reads a board's energy counter straight from NVML, with no code of joulemux."""

import ctypes
import time
import uuid
from dataclasses import dataclass

LONGEST_TICK_S = 1.0


@dataclass(frozen=True)
class Tick:
    joules: float
    time_s: float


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


def call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := library[function](*arguments):
        raise RuntimeError(f"{function} gave error {status}")
