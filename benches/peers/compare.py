"""Times joulemux and its peers in turns, on the same cores, and prints the ratios as a Markdown table.

Figures drift by a third or more on a shared machine, so only ratios from neighbouring runs count.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable

import ours
import theirs

Trial = Callable[[], float]
# The int8 weights that one token reads.
MODEL_BYTES = {"135M": 134_479_872, "360M": 361_758_720}
# Lets the last run's threads stop spinning.
PAUSE_SECONDS = 0.3


class Table:
    def __init__(self, rounds: int, only: str) -> None:
        self.rounds, self.only = rounds, only
        print("| Work | Against | joulemux | Other | Unit | Ratio | Range | Target |\n" + "|---" * 8 + "|")

    def compare(self, work: str, against: str, unit: str, target: float, trials: Callable[[], list[Trial]]) -> None:
        if self.only not in work:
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
        cells += [f"{ratios[0]:.2f} to {ratios[-1]:.2f}", f"{target}{'' if ratio >= target else ', missed'}"]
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
        table.compare(f"f32 GEMM {side} × {side} × {side}", "OpenBLAS", "GFLOP/s", 0.85, trials)
    for rows, cols in [(4096, 1024), (8, 131_072)]:
        table.compare(f"softmax {rows} × {cols}", "ONNX Runtime", "G values/s", 0.7, softmax(rows, cols))


def compare_model(table: Table, command: list[str], size: str) -> None:
    model = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    with ours.serve(command, model) as service:

        def compare(work: str, against: str, target: float, trials: Callable[[], list[Trial]]) -> None:
            table.compare(f"{size} {work}", against, "tokens/s", target, trials)

        decode = service.decode(128)
        compare("decode, 128 tokens", "llama.cpp", 1.25, lambda: [decode, theirs.llama(model, 0, 1, 128)])
        compare("prefill, 512 tokens", "llama.cpp", 1.8, lambda: [service.prefill(512), theirs.llama(model, 0, 512, 1)])
        long_context = "decode after 2,000 tokens"
        compare(
            long_context, "llama.cpp", 1.0, lambda: [service.decode_after(2000, 64), theirs.llama(model, 2000, 1, 64)]
        )
        limit = theirs.read_bandwidth_limit
        compare("decode, 128 tokens", "read bandwidth", 0.85, lambda: [decode, limit(MODEL_BYTES[size])])
        compare("decode, 8 at once", "one alone", 3.0, lambda: [service.decode(128, at_once=8), decode])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("joulemux", help="the release binary")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="only work whose name holds this text")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as data:
        command = [args.joulemux, "--data", data, "--fabric", "cpu", "--threads", str(theirs.THREADS)]
        # With no counter, the service does not calibrate its power while the peer is being timed.
        command += ["--sysfs", data]
        cpu = json.loads(subprocess.check_output([*command, "fabrics", "--json"]))["fabrics"][-1]
        print(f"{cpu['device']} ({cpu['driver']})\n{theirs.versions()}\n")
        table = Table(args.rounds, args.only)
        compare_kernels(table, command)
        for size in MODEL_BYTES:
            compare_model(table, command, size)


if __name__ == "__main__":
    main()
