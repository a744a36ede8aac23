"""Times joulemux and its peers in turns, on the same cores, and prints the ratios as a Markdown table.

Figures drift by a third or more on a shared machine, so only ratios from neighbouring runs count.
"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

import ours
import theirs
from gguf_files import gguf_file

Trial = Callable[[], float]
# Starts a service with this model, unless one is running.
Serve = Callable[[str], ours.Service]
# The int8 weights that one token reads.
MODEL_BYTES = {"135M": 134_479_872, "360M": 361_758_720}
# One position of the 1.7B model's KV cache.
LARGE_KV_BYTES = 198_144
# Lets the last run's threads stop spinning.
PAUSE_SECONDS = 0.3


class Table:
    def __init__(self, rounds: int, only: str) -> None:
        self.rounds, self.only = rounds, only
        print("| Work | Against | joulemux | Other | Unit | Ratio | Range | Target |\n" + "|---" * 8 + "|")

    def compare(self, work: str, against: str, unit: str, target: float, trials: Callable[[], list[Trial]]) -> None:
        if not re.search(self.only, f"{work}, against {against}"):
            return
        pair = trials()
        rates: list[list[float]] = [[], []]
        for round_index in range(self.rounds):
            for side in (0, 1) if round_index % 2 else (1, 0):
                time.sleep(PAUSE_SECONDS)
                rates[side].append(pair[side]())
        ratios = sorted(our / their for our, their in zip(*rates, strict=True))
        ratio = statistics.median(ratios)
        cells = [work, against, *(f"{statistics.median(side):.4g}" for side in rates), unit, f"{ratio:.2f}"]
        is_met = ratio <= target if unit == "MB" else ratio >= target
        cells += [f"{ratios[0]:.2f} to {ratios[-1]:.2f}", f"{target}{'' if is_met else ', missed'}"]
        print("| " + " | ".join(cells) + " |", flush=True)


def compare_kernels(table: Table, command: list[str]) -> None:
    def gemm(flags: str, peer: Callable[[int, int, int], Trial], m: int, k: int, n: int) -> Callable[[], list[Trial]]:
        return lambda: [ours.kernel(command, f"gemm {m} {k} {n} {flags}", 2 * m * k * n), peer(m, k, n)]

    def softmax(rows: int, cols: int) -> Callable[[], list[Trial]]:
        return lambda: [ours.kernel(command, f"softmax {rows} {cols}", rows * cols), theirs.softmax(rows, cols)]

    for m, k, n in [(1024, 1024, 1024), (2048, 2048, 2048), (16, 4096, 4096), (1, 4096, 4096)]:
        trials = gemm("--dtype int8", theirs.int8_gemm, m, k, n)
        table.compare(f"int8 GEMM {m} × {k} × {n}", "ONNX Runtime", "GOP/s", 1.2 if m > 1 else 1.0, trials)
    for side in (1024, 2048):
        # OpenBLAS packs its operands in every call, so we do too.
        trials = gemm("--dtype float32 --repack", theirs.f32_gemm, side, side, side)
        table.compare(f"f32 GEMM {side} × {side} × {side}", "OpenBLAS", "GFLOP/s", 0.95, trials)
    for rows, cols in [(4096, 1024), (8, 131_072)]:
        table.compare(f"softmax {rows} × {cols}", "ONNX Runtime", "G values/s", 0.95, softmax(rows, cols))


def compare_tensor_jobs(table: Table, command: list[str], serve: Serve, serve_first_release: Serve | None) -> None:
    def compare(name: str, bench: str, op: str, dtype: str, shape: tuple[int, int]) -> None:
        def trial(serve: Serve, is_whole_request: bool) -> Trial:
            return serve("synthetic:tiny").tensor_job(op, dtype, shape, is_whole_request)

        kernel = ours.kernel(command, bench, 1e9)
        table.compare(f"{name}, a job's `run_us`", "`bench`", "jobs/s", 0.67, lambda: [trial(serve, False), kernel])
        if serve_first_release:
            both = (serve, serve_first_release)
            table.compare(
                f"{name}, the whole request", "8c39b92", "jobs/s", 2.0, lambda: [trial(s, True) for s in both]
            )

    compare("softmax 4096 × 1024", "softmax 4096 1024", "softmax", "float32", (4096, 1024))
    compare("int8 GEMM 1024³", "gemm 1024 1024 1024 --dtype int8", "gemm", "int8", (1024, 1024))
    compare("f32 GEMM 1024³", "gemm 1024 1024 1024 --dtype float32", "gemm", "float32", (1024, 1024))


def compare_small_model(table: Table, serve: Serve, size: str) -> None:
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"

    def compare(work: str, against: str, target: float, trials: Callable[[ours.Service], list[Trial]]) -> None:
        table.compare(f"{size} {work}", against, "tokens/s", target, lambda: trials(serve(model)))

    def llama(context_tokens: int, batch_tokens: int, batches: int) -> Trial:
        return theirs.llama(gguf_file(model, "Q8_0"), context_tokens, batch_tokens, batches)

    def compare_after(context_tokens: int, target: float) -> None:
        work = f"decode after {context_tokens:,} tokens"
        compare(work, peer, target, lambda us: [us.decode_after(context_tokens, 64), llama(context_tokens, 1, 64)])

    peer = "llama.cpp Q8_0"
    compare("decode, 128 tokens", peer, 1.25, lambda us: [us.decode(128), llama(0, 1, 128)])
    compare("prefill, 512 tokens", peer, 1.8, lambda us: [us.prefill(512), llama(0, 512, 1)])
    compare_after(2000, 1.0)
    if size == "135M":
        compare_after(8000, 1.3)
    limit = partial(theirs.read_bandwidth_limit, MODEL_BYTES[size])
    compare("decode, 128 tokens", "read bandwidth", 0.85, lambda us: [us.decode(128), limit()])
    compare("decode, 8 at once", "one alone", 3.0, lambda us: [us.decode(128, at_once=8), us.decode(128)])


def compare_large_model(table: Table, serve: Serve, serve_first_release: Serve | None) -> None:
    model = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    file = partial(gguf_file, model, "Q4_K_M")

    def compare(
        work: str, against: str, unit: str, target: float, trials: Callable[[ours.Service], list[Trial]]
    ) -> None:
        table.compare(f"1.7B Q4_K_M {work}", against, unit, target, lambda: trials(serve(str(file()))))

    def memory_trials(service: ours.Service) -> list[Trial]:
        service.generate(ours.token_ids(256), 1)
        allowed_mb = (1.15 * file().stat().st_size + 256 * LARGE_KV_BYTES) / 1e6 + 120
        return [service.peak_memory_mb, lambda: allowed_mb]

    peer = "llama.cpp, same file"
    unit = "tokens/s"
    compare("decode, 64 tokens", peer, unit, 1.15, lambda us: [us.decode(64), theirs.llama(file(), 0, 1, 64)])
    compare("prefill, 256 tokens", peer, unit, 1.1, lambda us: [us.prefill(256), theirs.llama(file(), 0, 256, 1)])
    limit = theirs.read_bandwidth_limit
    compare("decode, 64 tokens", "read bandwidth", unit, 0.85, lambda us: [us.decode(64), limit(file().stat().st_size)])
    compare("peak memory", "1.15 × file + KV + 120 MB", "MB", 1.0, memory_trials)
    if serve_first_release:
        both = (serve, serve_first_release)
        work = "1.7B int8 prefill, 256 tokens"
        table.compare(work, "8c39b92", unit, 1.0, lambda: [start(model).prefill(256) for start in both])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("joulemux", help="the release binary")
    parser.add_argument("--first-release", help="a release build of 8c39b92, for the rows against it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="a regular expression, which picks rows by `WORK, against PEER`")
    args = parser.parse_args()
    with ExitStack() as stack:
        command = ours.command(args.joulemux, stack.enter_context(tempfile.TemporaryDirectory()), theirs.THREADS)

        @cache
        def serve_with(binary: str, model: str) -> ours.Service:
            return stack.enter_context(ours.serve(binary, model, theirs.THREADS))

        serve = partial(serve_with, args.joulemux)
        serve_first_release = partial(serve_with, args.first_release) if args.first_release else None
        cpu = json.loads(subprocess.check_output([*command, "fabrics", "--json"]))["fabrics"][-1]
        print(f"{cpu['device']} ({cpu['driver']})\n{theirs.versions()}\n")
        table = Table(args.rounds, args.only)
        compare_large_model(table, serve, serve_first_release)
        for size in MODEL_BYTES:
            compare_small_model(table, serve, size)
        compare_kernels(table, command)
        compare_tensor_jobs(table, command, serve, serve_first_release)


if __name__ == "__main__":
    main()
