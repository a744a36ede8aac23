"""Checks joulemux on a GPU: conformance, speed beside PyTorch, and joules against NVML.

The exit code is 0 if conformance passed and the digests agree, whatever the other rows say, and otherwise 1.
"""

import argparse
import array
import multiprocessing
import os
import random
import string
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from . import energy, peer, serving
from .peer import Times
from .product import FABRIC, Joulemux, Service

T = TypeVar("T")

GEMM_AIM, SOFTMAX_AIM, DECODE_AIM = 0.7, 1.0, 0.6
# A bill must be within its stated uncertainty of the counter, and that may be at most this share of the bill.
WIDEST_UNCERTAINTY = {"measured": 0.1, "calibrated": 0.3}
SOFTWARE_ADAPTERS = ("llvmpipe", "swiftshader")
RATE = "{:.0f} tokens/s"
NOT_A_MEASUREMENT = "NOT A MEASUREMENT: a smoke run or a simulated GPU. These figures only show that the script works."


@dataclass(frozen=True)
class Sizes:
    side: int
    copy_bytes: int
    timing_s: float
    compared_model: str
    model: str
    # The int8 weights that one token reads: every layer's and the head's, as in model/src/synthetic.rs.
    token_bytes: int
    tokens: int
    callers: int
    prompts: tuple[int, ...]
    # Enough for one generation to span the meter's shortest window.
    measured_tokens: int
    energy_side: int
    energy_window_s: float


FULL = Sizes(
    side=4096,
    copy_bytes=1 << 30,
    timing_s=1.0,
    compared_model="synthetic:1b",
    model="synthetic:8b",
    token_bytes=4096 * (32 * (6144 + 4096 + 3 * 14_336) + 128_256),
    tokens=256,
    callers=32,
    prompts=(2048, 7680),
    measured_tokens=1024,
    energy_side=2048,
    energy_window_s=6.0,
)
SMOKE = Sizes(
    side=64,
    copy_bytes=1 << 20,
    timing_s=0.02,
    compared_model="synthetic:tiny",
    model="synthetic:tiny",
    token_bytes=128 * (2 * (256 + 128 + 3 * 256) + 256),
    tokens=4,
    callers=2,
    prompts=(8,),
    measured_tokens=256,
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

    def row(
        self, name: str, ours: str, theirs: str = "", ratio: str = "", aim: str = "", met: bool | None = None
    ) -> None:
        """It is printed at once too, so that a run which is cut short keeps its figures."""
        self.rows.append((name, ours, theirs, ratio, aim, met))
        print("        " + "  ".join(filter(None, [name, ours, theirs, ratio])), file=sys.stderr, flush=True)

    def conformance(self) -> bool:
        results = []
        # Admission would pass over a set of kernels that fails, so each is forced in turn.
        for fabric, kernels in [(FABRIC, ""), ("webgpu:0", "workgroup"), ("webgpu:0", "invocation")]:
            name = f"conformance, {fabric} {kernels}".strip()
            results.append(cases := self.attempt(name, partial(self.conform, fabric, kernels)))
            self.row(name, f"{cases} cases pass" if cases else "FAILED", aim="pass", met=bool(cases))
        return all(results)

    def conform(self, fabric: str, kernels: str) -> int:
        (report,) = self.joulemux.run("conform", fabric=fabric, kernels=kernels)["fabrics"]
        device = report["device"]
        self.notes.append(f"{fabric}: {device}")
        if not self.smoke and any(name in device.lower() for name in SOFTWARE_ADAPTERS):
            raise RuntimeError(f"Vulkan finds only {device}; set VK_DRIVER_FILES to the GPU driver's JSON file")
        return int(report["cases"])

    def agreement(self) -> bool:
        """The corpus has small models only, whose kernels are too short to run into each other."""
        sizes, results = self.sizes, []
        prompt = "".join(random.Random(1).choices(string.ascii_letters, k=sizes.prompts[0]))

        def generate(fabric: str) -> str:
            arguments = ["--model", sizes.compared_model, "--raw", "--max-tokens", sizes.tokens // 2, prompt]
            return str(self.joulemux.run("run", "decode", *arguments, fabric=fabric)["output"]["digest"])

        expected = self.attempt(f"{sizes.compared_model} on cpu", partial(generate, "cpu"))
        for fabric in [FABRIC, "webgpu:0"]:
            digest = self.attempt(f"{sizes.compared_model} on {fabric}", partial(generate, fabric))
            results.append(digest is not None and digest == expected)
            self.row(f"{sizes.compared_model} on {fabric}", (digest or "-")[:19], aim="cpu's digest", met=results[-1])
        return all(results)

    def time_pytorch(self) -> dict[str, Times]:
        sizes = self.sizes
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            timing = child.submit(peer.time_all, not self.smoke, sizes.timing_s, sizes.side, sizes.copy_bytes)
            name, times = timing.result()
        self.notes.append(name)
        return times

    def kernels(self, pytorch: dict[str, Times]) -> None:
        side = self.sizes.side
        gemm = ["gemm", side, side, side, "--dtype"]
        for name, arguments, theirs, aim in [
            (f"int8 GEMM {side}^3", [*gemm, "int8"], pytorch.get("int8"), GEMM_AIM),
            (f"f32 GEMM {side}^3", [*gemm, "float32"], pytorch.get("float32"), GEMM_AIM),
            (f"softmax {side}^2", ["softmax", side, side], pytorch.get("softmax"), SOFTMAX_AIM),
        ]:
            both = self.attempt(name, partial(self.bench, *arguments)), theirs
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
        self.row(name, ours, theirs, show(ratio, "{:.2f}x"), f"{aim}x" if aim else "", met)

    def copy(self, times: Times | None) -> float | None:
        """Returns the device's bandwidth in GB/s, counting bytes read and written."""
        moved_gb = 2 * self.sizes.copy_bytes / 1e9
        on_device = moved_gb / times.on_device_s if times else None
        self.row("copy, on device", "", show(on_device, "{:.0f} GB/s"))
        self.row("  to it and back", "", show(moved_gb / times.with_transfers_s if times else None, "{:.1f} GB/s"))
        return on_device

    def decode(self, service: Service, copy_gb_per_s: float | None) -> None:
        sizes = self.sizes
        rate = self.attempt("decode", partial(serving.decode_per_s, service, sizes.model, sizes.tokens))
        gb_per_s = rate and rate * sizes.token_bytes / 1e9
        share = gb_per_s / copy_gb_per_s if gb_per_s and copy_gb_per_s else None
        ours = f"{rate:.1f} tokens/s, {gb_per_s:.0f} GB/s" if rate else "-"
        cells = ours, show(copy_gb_per_s, "{:.0f} GB/s"), show(share, "{:.0%}"), f"{DECODE_AIM:.0%}"
        self.row(f"decode {sizes.model}", *cells, share >= DECODE_AIM if share else None)

        batch = partial(serving.decode_per_s, service, sizes.model, sizes.tokens // 2, sizes.callers)
        self.row(f"  {sizes.callers} callers", show(self.attempt("a batch", batch), RATE))
        for length in sizes.prompts:
            long_prompt = partial(serving.long_prompt_per_s, service, sizes.model, length, sizes.tokens)
            prefill_per_s, decode_per_s = self.attempt(f"a prompt of {length}", long_prompt) or (None, None)
            self.row(f"prefill of {length} tokens", show(prefill_per_s, RATE))
            self.row("  decode after it", show(decode_per_s, RATE))

    def gemm_job(self, service: Service) -> dict[str, Any]:
        # Random values, because a GPU draws less power on zeros.
        side, seeded = self.sizes.energy_side, random.Random(1)
        matrix = service.upload_square(side, array.array("f", (seeded.gauss(0, 1) for _ in range(side**2))).tobytes())
        return {"op": "gemm", "a": matrix, "b": matrix, "output": "ref"}

    def joules(self, name: str, method: str, service: Service, job: Callable[[], dict[str, Any]]) -> None:
        """A `measured` figure is that of one long job, and `calibrated` ones are added up over a window."""
        rest_s, widest = self.sizes.energy_window_s, WIDEST_UNCERTAINTY[method]
        window_s, aim = 0 if method == "measured" else self.sizes.energy_window_s, f"{method}, +-{widest:.0%}"
        found = self.attempt(name, lambda: energy.compare(service, job(), window_s, rest_s))
        if found is None:
            self.row(name, "-", "-", "-", aim)
            return
        ours = f"{found.billed_j:.1f} +- {found.uncertainty_j:.1f} J, {' and '.join(sorted(found.methods))}"
        is_close = abs(found.billed_j - found.counted_j) <= found.uncertainty_j <= widest * found.billed_j
        ratio = f"{found.billed_j / found.counted_j:.2f}x"
        self.row(name, ours, f"{found.counted_j:.1f} J", ratio, aim, is_close and found.methods == {method})

    def energy(self, service: Service) -> None:
        sizes = self.sizes
        self.attempt("calibration", self.calibrate)
        self.joules("energy, f32 GEMMs", "calibrated", service, partial(self.gemm_job, service))
        short, long = (partial(serving.job, sizes.model, 1, tokens) for tokens in (sizes.tokens, sizes.measured_tokens))
        self.joules("energy, short generations", "calibrated", service, short)
        self.joules("energy, a long generation", "measured", service, long)

    def calibrate(self) -> None:
        self.bench("gemm", *[self.sizes.energy_side] * 3, "--dtype", "float32")
        self.joulemux.run("bench", "decode", "--model", self.sizes.model)

    def measure(self) -> None:
        pytorch = self.attempt("PyTorch", self.time_pytorch) or {}
        self.kernels(pytorch)
        copy_gb_per_s = self.copy(pytorch.get("copy"))
        if service := self.attempt(f"serving {self.sizes.model}", partial(Service, self.joulemux, self.sizes.model)):
            with closing(service):
                self.decode(service, copy_gb_per_s)
                self.energy(service)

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
            passed = all([check.conformance(), check.agreement()])
            check.measure()
        finally:
            print(check.report())
    return 0 if passed else 1
