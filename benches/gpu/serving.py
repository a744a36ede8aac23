"""Times generations at the HTTP client."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .product import Service


def job(model: str, prompt_tokens: int, tokens: int, seed: int = 0) -> dict[str, Any]:
    seeded = random.Random(seed)
    prompt = [seeded.randrange(256) for _ in range(prompt_tokens)]
    options = {"max_tokens": tokens, "ignore_eos": True, "prefix_cache": False}
    return {"op": "decode", "model": model, "prompt": prompt} | options


def elapsed_s(service: Service, jobs: list[dict[str, Any]]) -> float:
    """The quicker of two rounds of these jobs, sent together. The first round also captures the graphs."""

    def round_s() -> float:
        started_s = time.perf_counter()
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda each: service.post("/v1/jobs", each), jobs))
        return time.perf_counter() - started_s

    return min(round_s(), round_s())


def decode_per_s(service: Service, model: str, tokens: int, callers: int = 1) -> float:
    """With a prompt of one token, each generated token is one pass over the weights."""
    return callers * tokens / elapsed_s(service, [job(model, 1, tokens, seed) for seed in range(callers)])


def long_prompt_per_s(service: Service, model: str, prompt_tokens: int, tokens: int) -> tuple[float, float]:
    """The rates of a prefill, and of the decoding that follows it."""
    prefill_s = elapsed_s(service, [job(model, prompt_tokens, 1)])
    decode_s = elapsed_s(service, [job(model, prompt_tokens, 1 + tokens)]) - prefill_s
    return prompt_tokens / prefill_s, tokens / decode_s
