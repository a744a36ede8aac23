"""Multiplies NumPy arrays by a weight that is uploaded once. Start `joulemux serve` first."""

import io
import json
import os
from typing import Any
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray

URL = os.environ.get("JOULEMUX_URL", "http://127.0.0.1:7878")


def post(path: str, body: bytes) -> Any:
    with urlopen(URL + path, body) as response:
        return json.load(response)


def upload(array: NDArray[Any]) -> dict[str, str]:
    file = io.BytesIO()
    np.save(file, array)
    return {"ref": post("/v1/tensors", file.getvalue())["ref"]}


def download(ref: str) -> Any:
    with urlopen(f"{URL}/v1/tensors/{ref}") as response:
        return np.load(io.BytesIO(response.read()))


random = np.random.default_rng(7)
weight = random.integers(-128, 128, (512, 256), dtype=np.int8)
stored_weight = upload(weight)
for rows in (1, 64):
    x = random.integers(-128, 128, (rows, 512), dtype=np.int8)
    job = post("/v1/jobs", json.dumps({"op": "gemm", "a": upload(x), "b": stored_weight, "output": "ref"}).encode())
    # NumPy's own int8 product would wrap.
    np.testing.assert_array_equal(download(job["output"]["ref"]), x.astype(np.int32) @ weight.astype(np.int32))
    print(
        f"{rows} x 512 x 256 on {job['fabric']}: exact, {job['energy']['above_idle_uj']} µJ ({job['energy']['method']})"
    )
