"""A NATS server and joulemux nodes on loopback, which end with the benchmark."""

import http.client
import json
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PATIENCE_S = 120


def eventually(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"gave up waiting for {what}")
        time.sleep(0.1)


class Process:
    def __init__(self, pid: int, port: int) -> None:
        self.pid, self.port = pid, port

    def cpu_ns(self) -> int:
        """Of all its threads, past ones included, from the clock that `clock_getcpuclockid` would give."""
        return time.clock_gettime_ns(~self.pid << 3 | 2)


@contextmanager
def running(command: list[str], log: Path, before_port: str, when_ready: str) -> Iterator[Process]:
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as child:
        try:
            eventually(command[0], lambda: when_ready in log.read_text() or child.poll() is not None)
            if child.poll() is not None:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
            yield Process(child.pid, int(log.read_text().split(before_port)[1].split()[0]))
        finally:
            child.kill()


@contextmanager
def broker(folder: Path) -> Iterator[Process]:
    program = shutil.which("nats-server") or "/usr/sbin/nats-server"
    command = [program, "-js", "-a", "127.0.0.1", "-p", "-1", "-sd", str(folder / "nats")]
    with running(command, folder / "nats.log", "client connections on 127.0.0.1:", "Server is ready") as process:
        yield process


@contextmanager
def node(binary: str, folder: Path, name: str, nats: Process) -> Iterator[Process]:
    flags = "--listen 127.0.0.1:0 --fabric cpu --model synthetic:tiny --no-idle-calibration --cross-check-rate 0"
    cluster = f"--nats nats://127.0.0.1:{nats.port} --node {name} --log-level warn"
    command = [binary, "serve", "--data", str(folder / name), *flags.split(), *cluster.split()]
    with running(command, folder / f"{name}.log", "listening on http://127.0.0.1:", "ready; try") as process:
        yield process


class Client:
    def __init__(self, service: Process) -> None:
        self.connection = http.client.HTTPConnection("127.0.0.1", service.port)

    def call(self, path: str, body: bytes | None = None) -> tuple[float, Any]:
        """The milliseconds until the whole answer had come, and the answer."""
        start = time.perf_counter()
        self.connection.request("GET" if body is None else "POST", path, body)
        response = self.connection.getresponse()
        text = response.read()
        waited_ms = 1000 * (time.perf_counter() - start)
        if response.status != 200:
            raise SystemExit(f"{path} answered {text!r}")
        return waited_ms, json.loads(text)

    def remote_fabrics(self) -> int:
        fabrics = self.call("/v1/fabrics")[1]["fabrics"]
        return sum("node" in fabric and fabric["status"] == "admitted" for fabric in fabrics)


class Wire:
    """Just enough of the NATS protocol to copy what a node publishes."""

    def __init__(self, nats: Process, subject: str) -> None:
        self.socket = socket.create_connection(("127.0.0.1", nats.port))
        self.socket.sendall(f'CONNECT {{"verbose": false}}\r\nSUB {subject} 1\r\n'.encode())
        self.lines = self.socket.makefile("rb")

    def next(self) -> bytes:
        for line in self.lines:
            if line.startswith(b"PING"):
                self.socket.sendall(b"PONG\r\n")
            if line.startswith(b"MSG"):
                return self.lines.read(int(line.split()[-1]))
        raise SystemExit("NATS closed the connection")

    def put(self, bucket: str, key: str, value: bytes) -> None:
        self.socket.sendall(f"PUB $KV.joulemux-{bucket}.{key} {len(value)}\r\n".encode() + value + b"\r\n")
