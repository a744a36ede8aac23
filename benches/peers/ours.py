"""joulemux on the cpu fabric. Models are timed through the HTTP API, with digests, metering and the receipt."""

import io
import json
import random
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import Any

import numpy as np

Trial = Callable[[], float]
KERNEL_MS = 500
JOBS_PER_TRIAL = 3
RNG = np.random.default_rng(0)
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def command(binary: str, data: str, threads: int) -> list[str]:
    # With no counter, the service does not calibrate its power while the peer is being timed.
    return [binary, "--data", data, "--sysfs", data, "--fabric", "cpu", "--threads", str(threads)]


def kernel(command: list[str], arguments: str, work: float) -> Trial:
    """`joulemux bench`, in billions of units of `work` a second."""
    bench = [*command, "bench", *arguments.split(), "--json", "--duration-ms", str(KERNEL_MS)]
    return lambda: work / float(json.loads(subprocess.check_output(bench))["results"][0]["median_ns"])


def token_ids(count: int) -> list[int]:
    return [random.randrange(100, 10_000) for _ in range(count)]


class Service:
    def __init__(self, url: str, model: str, process_id: int) -> None:
        self.url = url
        self.model = model
        self.process_id = process_id

    def run(self, job: dict[str, Any]) -> tuple[float, Any]:
        """The seconds that the caller waited, and the response."""
        body = json.dumps(job).encode()
        start = time.perf_counter()
        response = json.load(OPENER.open(f"{self.url}/v1/jobs", body))
        return time.perf_counter() - start, response

    def upload_random(self, dtype: str, shape: tuple[int, int]) -> dict[str, str]:
        values = RNG.integers(-128, 128, shape) if dtype == "int8" else RNG.standard_normal(shape)
        file = io.BytesIO()
        np.save(file, values.astype(dtype))
        return {"ref": json.load(OPENER.open(f"{self.url}/v1/tensors", file.getvalue()))["ref"]}

    def tensor_job(self, op: str, dtype: str, shape: tuple[int, int], is_whole_request: bool) -> Trial:
        """Jobs a second, each on a stored operand that no job has used, and with its result stored."""
        job: dict[str, Any] = {"op": op, "output": "ref", "objective": "latency"}
        if op == "gemm":
            job["b"] = self.upload_random(dtype, shape)

        def seconds() -> float:
            waited_s, response = self.run(job | {"a" if op == "gemm" else "x": self.upload_random(dtype, shape)})
            return waited_s if is_whole_request else response["timing"]["run_us"] / 1e6

        return lambda: 1 / statistics.median(seconds() for _ in range(JOBS_PER_TRIAL))

    def peak_memory_mb(self) -> float:
        status = Path(f"/proc/{self.process_id}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def generate(self, prompt: list[int], tokens: int, reuse_prefix: bool = False) -> tuple[float, Any]:
        job = {"op": "decode", "model": self.model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        return self.run(job | {"prefix_cache": reuse_prefix})

    def prefill(self, tokens: int) -> Trial:
        return lambda: tokens / self.generate(token_ids(tokens), 1)[0]

    def decode(self, tokens: int, at_once: int = 1) -> Trial:
        def trial() -> float:
            start = time.perf_counter()
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(lambda _: self.generate(token_ids(1), tokens), range(at_once)))
            return at_once * tokens / (time.perf_counter() - start)

        return trial

    def decode_after(self, context_tokens: int, tokens: int) -> Trial:
        """The context comes from the prefix cache, and the time to copy it counts against us."""
        prompt = token_ids(context_tokens + 1)
        self.generate(prompt, 1, reuse_prefix=True)
        return lambda: tokens / self.generate(prompt, tokens, reuse_prefix=True)[0]


def wait_until_ready(process: subprocess.Popen[str]) -> str:
    """Returns the service's URL."""
    log = ""
    for line in process.stderr or []:
        log += line
        if line.startswith("ready"):
            # A full pipe would stop the service.
            Thread(target=lambda: list(process.stderr or []), daemon=True).start()
            return log.split("listening on ")[1].split()[0]
    raise RuntimeError(f"joulemux did not start:\n{log}")


@contextmanager
def serve(binary: str, model: str, threads: int) -> Iterator[Service]:
    # The data folder is on a disk, as a user's is. Calibration would take the cores whenever it is the peer's turn.
    with tempfile.TemporaryDirectory(dir=Path.home()) as data:
        arguments = ["serve", "--listen", "127.0.0.1:0", "--model", model, "--no-idle-calibration"]
        with subprocess.Popen(command(binary, data, threads) + arguments, stderr=subprocess.PIPE, text=True) as process:
            try:
                yield Service(wait_until_ready(process), model, process.pid)
            finally:
                process.kill()
