"""Times the conversion and the loading of models, and prints a Markdown table.

Each model's files are downloaded first, and are in the page cache when it is timed.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM3-3B"]


@dataclass
class Cost:
    seconds: float
    peak_mb: float


def run(command: list[str], folder: Path) -> Cost:
    environment = os.environ | {"JOULEMUX_CACHE": str(folder / "cache"), "JOULEMUX_DATA": str(folder / "data")}
    with (folder / "output").open("wb") as output, (folder / "log").open("wb") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError((folder / "log").read_text())
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6)


def measure(binary: str, model: str) -> tuple[float, Cost, Cost]:
    """The converted gigabytes, a conversion into an empty cache, and a later start up to its first token."""
    with tempfile.TemporaryDirectory(dir=Path.home()) as name:
        folder = Path(name)
        conversion = run([binary, "models", "pull", model, "--json"], folder)
        size_gb = json.loads((folder / "output").read_text())["converted_bytes"] / 1e9
        decode = [binary, "run", "decode", "--fabric", "cpu", "--raw", "--max-tokens", "1", "Hello", "--model"]
        # The first start in a data folder tests and times the fabric.
        run([*decode, "synthetic:tiny"], folder)
        return size_gb, conversion, run([*decode, model], folder)


def cells(costs: list[Cost], size_gb: float) -> list[str]:
    seconds = statistics.median(cost.seconds for cost in costs)
    return [f"{seconds:.1f}", f"{seconds / size_gb:.1f}", f"{max(cost.peak_mb for cost in costs):,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("joulemux", help="the release binary")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Model | Converted, GB | Conversion, s | s per GB | Peak MB | Loading, s | s per GB | Peak MB |")
    print("|---" * 8 + "|")
    for model in args.models:
        # This round downloads, and is not counted.
        size_gb, _, _ = measure(args.joulemux, model)
        rounds = [measure(args.joulemux, model) for _ in range(args.rounds)]
        row = [model.split("/")[-1], f"{size_gb:.2f}"]
        row += cells([conversion for _, conversion, _ in rounds], size_gb)
        row += cells([loading for _, _, loading in rounds], size_gb)
        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
