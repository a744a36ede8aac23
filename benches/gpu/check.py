"""Checks joulemux on a GPU: conformance, speed beside PyTorch, and joules against NVML.

The exit code is 0 if conformance passed, whatever the other rows say, and otherwise 1.
"""

import argparse
import array
import os
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from . import energy
from .peer import Peer, Times
from .product import FABRIC, Joulemux, Service

T = TypeVar("T")

GEMM_AIM, SOFTMAX_AIM, DECODE_AIM = 0.7, 1.0, 0.6
SOFTWARE_ADAPTERS = ("llvmpipe", "swiftshader")
NOT_A_MEASUREMENT = "NOT A MEASUREMENT: a smoke run or a simulated GPU. These figures only show that the script works."


@dataclass(frozen=True)
class Sizes:
    side: int
    copy_bytes: int
    timing_s: float
    model: str
    # The int8 weights that one token reads: every layer's and the head's, as in model/src/synthetic.rs.
    token_bytes: int
    tokens: int
    energy_side: int
    energy_window_s: float


FULL = Sizes(
    side=4096,
    copy_bytes=1 << 30,
    timing_s=1.0,
    model="synthetic:8b",
    token_bytes=4096 * (32 * (6144 + 4096 + 3 * 14_336) + 128_256),
    tokens=256,
    energy_side=2048,
    energy_window_s=6.0,
)
SMOKE = Sizes(
    side=64,
    copy_bytes=1 << 20,
    timing_s=0.02,
    model="synthetic:tiny",
    token_bytes=128 * (2 * (256 + 128 + 3 * 256) + 256),
    tokens=4,
    energy_side=128,
    energy_window_s=2.0,
)


class Check:
    """The steps, and the table that they fill. A figure that could not be had shows as `-`."""

    def __init__(self, joulemux: Joulemux, smoke: bool) -> None:
        self.joulemux, self.smoke, self.sizes = joulemux, smoke, SMOKE if smoke else FULL
        self.started = time.monotonic()
        self.rows: list[tuple[str, str, str, str, str, bool | None]] = []
        self.notes: list[str] = []
        self.failures: list[str] = []

    def attempt(self, name: str, step: Callable[[], T]) -> T | None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {name}", file=sys.stderr, flush=True)
        try:
            return step()
        except Exception as error:  # noqa: BLE001 - no kind of failure may stop the other steps
            self.failures.append(f"FAILED {name}: {type(error).__name__}: {error}")
            return None

    def conformance(self) -> bool:
        results = []
        # Admission would pass over a set of kernels that fails, so each is forced in turn.
        for fabric, kernels in [(FABRIC, ""), ("webgpu:0", "workgroup"), ("webgpu:0", "invocation")]:
            name = f"conformance, {fabric} {kernels}".strip()
            results.append(cases := self.attempt(name, partial(self.conform, fabric, kernels)))
            self.rows.append((name, f"{cases} cases pass" if cases else "FAILED", "", "", "pass", bool(cases)))
        return all(results)

    def conform(self, fabric: str, kernels: str) -> int:
        (report,) = self.joulemux.run("conform", fabric=fabric, kernels=kernels)["fabrics"]
        device = report["device"]
        self.notes.append(f"{fabric}: {device}")
        if not self.smoke and any(name in device.lower() for name in SOFTWARE_ADAPTERS):
            raise RuntimeError(f"Vulkan finds only {device}; set VK_DRIVER_FILES to the GPU driver's JSON file")
        return int(report["cases"])

    def kernels(self, peer: Peer | None) -> None:
        side = self.sizes.side
        gemm = ["gemm", side, side, side, "--dtype"]
        for name, arguments, time_peer, aim in [
            (f"int8 GEMM {side}^3", [*gemm, "int8"], Peer.gemm_int8, GEMM_AIM),
            (f"f32 GEMM {side}^3", [*gemm, "float32"], Peer.gemm_float32, GEMM_AIM),
            (f"softmax {side}^2", ["softmax", side, side], Peer.softmax, SOFTMAX_AIM),
        ]:
            ours = self.attempt(name, partial(self.bench, *arguments))
            theirs = self.attempt(f"{name} in PyTorch", partial(time_peer, peer, side)) if peer else None
            both = ours, theirs
            self.time_row(f"{name}, on device", [times.on_device_s if times else None for times in both], aim)
            self.time_row("  with transfers", [times.with_transfers_s if times else None for times in both], None)

    def bench(self, *arguments: object) -> Times:
        duration_ms = round(self.sizes.timing_s * 1e3)
        (result,) = self.joulemux.run("bench", *arguments, "--duration-ms", duration_ms)["results"]
        return Times(result["device_ns"] / 1e9, result["median_ns"] / 1e9)

    def time_row(self, name: str, times_s: list[float | None], aim: float | None) -> None:
        ours_s, theirs_s = times_s
        ratio = theirs_s / ours_s if ours_s and theirs_s else None
        ours, theirs = (show(time_s and time_s * 1e3, "{:.3f} ms") for time_s in times_s)
        met = ratio >= aim if ratio and aim else None
        self.rows.append((name, ours, theirs, show(ratio, "{:.2f}x"), f"{aim}x" if aim else "", met))

    def copy(self, peer: Peer | None) -> float | None:
        """Returns the device's bandwidth in GB/s, counting bytes read and written."""
        times = self.attempt("copy in PyTorch", partial(peer.copy, self.sizes.copy_bytes)) if peer else None
        moved_gb = 2 * self.sizes.copy_bytes / 1e9
        on_device, by_host = (
            (moved_gb / times.on_device_s, moved_gb / times.with_transfers_s) if times else (None, None)
        )
        self.rows.append(("copy, on device", "", show(on_device, "{:.0f} GB/s"), "", "", None))
        self.rows.append(("  to it and back", "", show(by_host, "{:.1f} GB/s"), "", "", None))
        return on_device

    def decode_job(self) -> dict[str, Any]:
        """With a prompt of one token, each generated token is one pass over the weights."""
        sizes = self.sizes
        return {"op": "decode", "model": sizes.model, "prompt": [1], "max_tokens": sizes.tokens, "ignore_eos": True}

    def tokens_per_s(self, service: Service) -> float:
        service.post("/v1/jobs", self.decode_job())
        started = time.perf_counter()
        tokens = service.post("/v1/jobs", self.decode_job())["output"]["tokens"]
        return len(tokens) / (time.perf_counter() - started)

    def decode(self, service: Service, copy_gb_per_s: float | None) -> None:
        rate = self.attempt("decode", partial(self.tokens_per_s, service))
        gb_per_s = rate and rate * self.sizes.token_bytes / 1e9
        share = gb_per_s / copy_gb_per_s if gb_per_s and copy_gb_per_s else None
        ours = f"{rate:.1f} tokens/s, {gb_per_s:.0f} GB/s" if rate else "-"
        cells = ours, show(copy_gb_per_s, "{:.0f} GB/s"), show(share, "{:.0%}"), f"{DECODE_AIM:.0%}"
        self.rows.append((f"decode {self.sizes.model}", *cells, share >= DECODE_AIM if share else None))

    def gemm_job(self, service: Service) -> dict[str, Any]:
        # Random values, because a GPU draws less power on zeros.
        side, seeded = self.sizes.energy_side, random.Random(1)
        matrix = service.upload_square(side, array.array("f", (seeded.gauss(0, 1) for _ in range(side**2))).tobytes())
        return {"op": "gemm", "a": matrix, "b": matrix, "output": "ref"}

    def joules(self, name: str, service: Service, job: Callable[[], dict[str, Any]]) -> None:
        found = self.attempt(name, lambda: energy.compare(service, job(), self.sizes.energy_window_s))
        if found is None:
            self.rows.append((name, "-", "-", "-", "within +-", None))
            return
        ours, theirs = f"{found.billed_j:.1f} +- {found.uncertainty_j:.1f} J", f"{found.counted_j:.1f} J"
        met = abs(found.billed_j - found.counted_j) <= found.uncertainty_j
        self.rows.append((name, ours, theirs, f"{found.billed_j / found.counted_j:.2f}x", "within +-", met))

    def calibrate(self) -> None:
        self.bench("gemm", *[self.sizes.energy_side] * 3, "--dtype", "float32")
        self.joulemux.run("bench", "decode", "--model", self.sizes.model)

    def measure(self) -> None:
        peer = self.attempt("loading PyTorch", partial(Peer, not self.smoke, self.sizes.timing_s))
        self.notes += [peer.name] if peer else []
        self.kernels(peer)
        copy_gb_per_s = self.copy(peer)
        if service := self.attempt(f"serving {self.sizes.model}", partial(Service, self.joulemux, self.sizes.model)):
            with closing(service):
                self.decode(service, copy_gb_per_s)
                self.attempt("calibration", self.calibrate)
                self.joules("energy above idle, f32 GEMMs", service, partial(self.gemm_job, service))
                self.joules("energy above idle, decode", service, self.decode_job)

    def report(self) -> str:
        is_measurement = not self.smoke and not any("Simulated" in note for note in self.notes)
        verdicts = {True: "met", False: "MISSED"} if is_measurement else {}
        rows = [["CHECK", "JOULEMUX", "PYTORCH OR NVML", "RATIO", "H100 AIM", ""]]
        rows += [[*row[:5], "" if row[5] is None else verdicts.get(row[5], "")] for row in self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        warning = [] if is_measurement else [NOT_A_MEASUREMENT]
        took = f"took {time.monotonic() - self.started:.0f} s"
        return "\n".join([*warning, *table, "", *self.notes, *self.failures, took, *warning])


def show(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the path of a release build of joulemux")
    parser.add_argument("--smoke", action="store_true", help="test this script: tiny sizes, and PyTorch on the CPU")
    arguments = parser.parse_args()
    binary = arguments.binary.resolve()
    if not (binary.is_file() and os.access(binary, os.X_OK)):
        parser.error(f"{binary} is not a program; build one with `cargo build --release`")
    # This overrides PyTorch's own setting in cuBLAS, whatever the user's environment asks for.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        if arguments.smoke:
            # The simulator's processes share one energy counter only through this file.
            os.environ["CUDASIM_STATE_FILE"] = f"{folder}/simulator"
        check = Check(Joulemux(binary, Path(folder)), arguments.smoke)
        try:
            passed = check.conformance()
            check.measure()
        finally:
            print(check.report())
    return 0 if passed else 1
