"""Drives a joulemux binary, through its commands and its HTTP API."""

import json
import os
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

FABRIC = "cuda:0"
TIMEOUT_S = 150


class Joulemux:
    """A binary whose data and cache are in `folder`, and which sees none of the user's settings."""

    def __init__(self, binary: Path, folder: Path) -> None:
        self.binary, self.folder = binary, folder
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("JOULEMUX_")}
        self.environment |= {"JOULEMUX_DATA": str(folder / "data"), "JOULEMUX_CACHE": str(folder / "cache")}
        # Calibration in the background would be on the counter that the jobs are compared with.
        self.environment["JOULEMUX_NO_IDLE_CALIBRATION"] = "true"

    def run(self, *arguments: object, fabric: str = FABRIC, kernels: str = "") -> Any:
        """A command's JSON. A failure raises with the command's own reasons."""
        command = [str(self.binary), *map(str, arguments), "--fabric", fabric, "--json"]
        environment = self.environment | {"JOULEMUX_WEBGPU_KERNELS": kernels}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
        if done.returncode == 0:
            return json.loads(done.stdout)
        reports = json.loads(done.stdout).get("fabrics", []) if done.stdout.startswith("{") else []
        reasons = [report["reason"] for report in reports if report["reason"]]
        raise RuntimeError("; ".join([last_line(done.stderr) or f"exit code {done.returncode}", *reasons]))


class Service:
    """`joulemux serve` on a free loopback port. It is ready when the constructor returns."""

    def __init__(self, joulemux: Joulemux, model: str) -> None:
        self.url = ""
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        log = joulemux.folder / "serve.log"
        command = [str(joulemux.binary), "serve", "--listen", "127.0.0.1:0", "--fabric", FABRIC, "--model", model]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, env=joulemux.environment, stdout=output, stderr=output)
        try:
            self.wait_until_ready(joulemux.folder / "data" / "service.url", log)
        except BaseException:
            self.close()
            raise

    def wait_until_ready(self, address_file: Path, log: Path) -> None:
        deadline, cause = time.monotonic() + TIMEOUT_S, "it gave no address"
        while time.monotonic() < deadline:
            if self.process.poll() is not None:
                raise RuntimeError(f"the service ended: {last_line(log.read_text())}")
            try:
                self.url = address_file.read_text()
                self.request("/readyz")
                return
            except (OSError, RuntimeError, ValueError) as error:
                cause = str(error)
            time.sleep(0.2)
        raise RuntimeError(f"the service was not ready in {TIMEOUT_S} s: {cause}")

    def request(self, path: str, body: bytes | None = None) -> bytes:
        try:
            with self.opener.open(self.url + path, body, TIMEOUT_S) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{path}: {json.load(error)['detail']}") from None

    def post(self, path: str, job: dict[str, Any]) -> Any:
        return json.loads(self.request(path, json.dumps(job | {"fabric": FABRIC}).encode()))

    def upload_square(self, side: int, float32s: bytes) -> Any:
        """Stores a matrix, and returns the tensor that names it in a job."""
        header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({side}, {side}), }}".ljust(117) + "\n"
        npy = b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + float32s
        return {"ref": json.loads(self.request("/v1/tensors", npy))["ref"]}

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
