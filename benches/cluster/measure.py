"""What a remote job adds to a local one, and what routing costs among many nodes. Usage: measure.py BINARY"""

import base64
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from typing import Any

from nodes import Client, Process, Wire, broker, eventually, node

SIMULATED_NODES = 1000
MATRIX = {"dtype": "int8", "shape": [4, 4], "data": list(range(16))}
GEMM = {"op": "gemm", "a": MATRIX, "b": MATRIX}
DECODE = {"op": "decode", "model": "synthetic:tiny", "prompt": "Hello", "max_tokens": 16}

Job = dict[str, Any]


def large_softmax() -> Job:
    """8 MiB each way. Its values are new each time, so that the object store has never seen them."""
    values = random.randbytes(1 << 21)
    data = bytearray(b"\0\0\0\x3f" * len(values))
    data[::4] = values
    tensor = {"dtype": "float32", "shape": [1024, 2048], "base64": base64.b64encode(data).decode()}
    return {"op": "softmax", "x": tensor, "output": "base64"}


def compare(name: str, job: Callable[[], Job], pairs: int, client: Client, processes: list[Process]) -> None:
    """Sends each job to the node's own fabric and to the other's, in turns."""
    waits_ms: dict[str, list[float]] = {"cpu": [], "b/cpu": []}
    cpu_ms: dict[str, list[float]] = {"cpu": [], "b/cpu": []}
    for _ in range(pairs):
        for fabric, waits in waits_ms.items():
            body, before_ns = json.dumps(job() | {"fabric": fabric}).encode(), sum(p.cpu_ns() for p in processes)
            waited_ms, response = client.call("/v1/jobs", body)
            assert response["fabric"] == fabric
            # The order is acknowledged after the answer.
            time.sleep(0.002 + waited_ms / 5000)
            waits.append(waited_ms)
            cpu_ms[fabric].append((sum(p.cpu_ns() for p in processes) - before_ns) / 1e6)
    added_ms = [remote - local for local, remote in zip(*waits_ms.values(), strict=True)]
    local, remote = map(statistics.median, waits_ms.values())
    deciles, (local_cpu, remote_cpu) = statistics.quantiles(added_ms, n=10), map(statistics.median, cpu_ms.values())
    added = f"{deciles[4]:.1f} ({deciles[0]:.1f} to {deciles[8]:.1f})"
    print(f"| {name} | {local:.1f} | {remote:.1f} | {added} | {remote_cpu - local_cpu:.1f} |", flush=True)


def time_routes(label: str, client: Client, service: Process) -> None:
    medians_ms = []
    for job in [GEMM, DECODE]:
        waits_ms = [client.call("/v1/route", json.dumps(job).encode())[0] for _ in range(500)]
        medians_ms.append(f"{statistics.median(waits_ms):.2f}")
    receipt_bytes = len(
        json.dumps(client.call("/v1/jobs", json.dumps(GEMM | {"fabric": "cpu"}).encode())[1]["receipt"])
    )
    # The meters and the cosignatures follow a job.
    time.sleep(12)
    before_ns = service.cpu_ns()
    time.sleep(10)
    idle_percent = (service.cpu_ns() - before_ns) / 1e8
    print(f"| {label} | {' | '.join(medians_ms)} | {receipt_bytes / 1000:.1f} | {idle_percent:.2f}% |", flush=True)


def simulate(pulses: Wire, card: bytes, stop: Event) -> None:
    """Repeats a real node's card, and each of its pulses, under many names. They run no job."""
    names = [f"copy-{index}" for index in range(SIMULATED_NODES)]
    for name in names:
        pulses.put("cards", name, card)
    while not stop.is_set():
        pulse = json.dumps(json.loads(pulses.next()) | {"card_digest": "fixed"}).encode()
        for name in names:
            pulses.put("nodes", name, pulse)


def main(binary: str, folder: Path) -> None:
    with broker(folder) as nats, node(binary, folder, "a", nats) as a:
        cards = Wire(nats, "$KV.joulemux-cards.b")
        with node(binary, folder, "b", nats) as b:
            eventually("the other node", Client(a).remote_fabrics)
            card = next(card for card in iter(cards.next, b"") if json.loads(card)["models"])
            print("| Job | Local, ms | Remote, ms | Added, ms | Added CPU time, ms |\n|---|---|---|---|---|")
            compare("4 × 4 int8 GEMM", lambda: GEMM, 1000, Client(a), [a, b, nats])
            compare("16 tokens of synthetic:tiny", lambda: DECODE, 300, Client(a), [a, b, nats])
            compare("Softmax of 8 MiB, inline both ways", large_softmax, 20, Client(a), [a, b, nats])

            print(
                "\n| Other nodes | GEMM, ms | Generation, ms | Receipt, kB | Idle, of a core |\n|---|---|---|---|---|"
            )
            time_routes("1", Client(a), a)
            stop = Event()
            copies = Thread(target=simulate, args=(Wire(nats, "$KV.joulemux-nodes.b"), card, stop), daemon=True)
            copies.start()
            eventually("the copies", lambda: Client(a).remote_fabrics() > SIMULATED_NODES)
            time_routes(f"{SIMULATED_NODES + 1:,}", Client(a), a)
            assert Client(a).remote_fabrics() > SIMULATED_NODES, "some copies fell silent"
            stop.set()
            copies.join()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
