"""joulemux on the cpu fabric. Models are timed through the HTTP API, with digests, metering and the receipt."""

import json
import random
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread
from typing import Any

Trial = Callable[[], float]
KERNEL_MS = 500
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def kernel(command: list[str], arguments: str, work: float) -> Trial:
    """`joulemux bench`, in billions of units of `work` a second."""
    bench = [*command, "bench", *arguments.split(), "--json", "--duration-ms", str(KERNEL_MS)]
    return lambda: work / float(json.loads(subprocess.check_output(bench))["results"][0]["median_ns"])


def token_ids(count: int) -> list[int]:
    return [random.randrange(100, 10_000) for _ in range(count)]


class Service:
    def __init__(self, url: str, model: str) -> None:
        self.url, self.model = url, model

    def generate(self, prompt: list[int], tokens: int, reuse_prefix: bool = False) -> tuple[float, Any]:
        """The seconds that the caller waited, and the response."""
        job = {"op": "decode", "model": self.model, "prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
        body = json.dumps(job | {"prefix_cache": reuse_prefix}).encode()
        start = time.perf_counter()
        response = json.load(OPENER.open(f"{self.url}/v1/jobs", body))
        return time.perf_counter() - start, response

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


@contextmanager
def serve(command: list[str], model: str) -> Iterator[Service]:
    # Calibration would take the cores whenever it is the peer's turn.
    arguments = [*command, "serve", "--listen", "127.0.0.1:0", "--model", model, "--no-idle-calibration"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            for line in process.stderr or []:
                log += line
                if line.startswith("ready"):
                    break
            else:
                raise RuntimeError(f"joulemux did not start:\n{log}")
            # A full pipe would stop the service.
            Thread(target=lambda: list(process.stderr or []), daemon=True).start()
            yield Service(log.split("listening on ")[1].split()[0], model)
        finally:
            process.kill()
