"""The tools that a user would pick instead. Each function returns a trial: one timed run, giving a rate."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llama_cpp as lc
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Trial = Callable[[], float]
THREADS = len(os.sched_getaffinity(0))
KERNEL_SECONDS = 0.5
WARM_UP_TOKENS = 32
RNG = np.random.default_rng(0)


def median_seconds(work: Callable[[], object]) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < KERNEL_SECONDS:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def onnx_operator(
    name: str, x: NDArray[Any], out: NDArray[Any], weight: NDArray[Any] | None = None
) -> Callable[[], None]:
    """The weight is a constant, so it is packed once. The output buffer is reused, as ours is."""
    x_info, y_info = (
        helper.make_tensor_value_info(label, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for label, array in (("x", x), ("y", out))
    )
    constants = [] if weight is None else [numpy_helper.from_array(weight, "w")]
    node = helper.make_node(name, ["x"] + [constant.name for constant in constants], ["y"])
    graph = helper.make_graph([node], name, [x_info], [y_info], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def run(_keep_alive: object = (x, out)) -> None:
        session.run_with_iobinding(binding)

    return run


def int8_gemm(m: int, k: int, n: int) -> Trial:
    """ONNX Runtime's quickest kernel among those that are exact here: some saturate. In GOP/s."""
    exact_kernels = []
    for left, right in (("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8")):
        a = RNG.integers(0, 256, (m, k), dtype=np.uint8).view(left)
        b = RNG.integers(0, 256, (k, n), dtype=np.uint8).view(right)
        out = np.empty((m, n), np.int32)
        run = onnx_operator("MatMulInteger", a, out, b)
        run()
        if (out[:8] == a[:8].astype(np.float64) @ b.astype(np.float64)).all():
            exact_kernels.append(run)
    quickest = min(exact_kernels, key=median_seconds)
    return lambda: 2e-9 * m * k * n / median_seconds(quickest)


def f32_gemm(m: int, k: int, n: int) -> Trial:
    """NumPy's OpenBLAS, in GFLOP/s."""
    a, b = RNG.standard_normal((m, k), np.float32), RNG.standard_normal((k, n), np.float32)
    out = np.empty((m, n), np.float32)
    return lambda: 2e-9 * m * k * n / median_seconds(lambda: np.matmul(a, b, out=out))


def softmax(rows: int, cols: int) -> Trial:
    """ONNX Runtime, in billions of values a second."""
    x = RNG.standard_normal((rows, cols), np.float32) * 4
    run = onnx_operator("Softmax", x, np.empty_like(x))
    return lambda: 1e-9 * x.size / median_seconds(run)


def read_bandwidth_limit(weight_bytes: int) -> Trial:
    """The tokens a second at which NumPy can just read that many bytes."""
    parts = np.array_split(np.ones(weight_bytes // 4, np.int32), THREADS)
    pool = ThreadPoolExecutor(THREADS)
    return lambda: 1 / median_seconds(lambda: list(pool.map(np.max, parts)))


@lc.llama_log_callback  # type: ignore[untyped-decorator]
def discard_log(_level: int, _text: bytes, _data: object) -> None:
    pass


lc.llama_log_set(discard_log, None)
lc.llama_backend_init()


@functools.cache
def load_weights(file: Path) -> Any:
    return lc.llama_model_load_from_file(bytes(file), lc.llama_model_default_params())


def llama(file: Path, context_tokens: int, batch_tokens: int, batches: int) -> Trial:
    """llama.cpp in tokens a second, after a context that is not timed and with no sampling."""
    weights = load_weights(file)

    def prepare(flash_attention: int) -> Trial:
        params = lc.llama_context_default_params()
        params.n_ctx = params.n_batch = context_tokens + batch_tokens * batches
        params.n_threads = params.n_threads_batch = THREADS
        params.flash_attn_type = flash_attention
        context = lc.llama_init_from_model(weights, params)

        def feed(count: int) -> None:
            ids = (lc.llama_token * count)(*RNG.integers(100, 10_000, count).tolist())
            if lc.llama_decode(context, lc.llama_batch_get_one(ids, count)) != 0:
                raise RuntimeError("llama_decode failed")
            lc.llama_synchronize(context)

        def trial() -> float:
            lc.llama_memory_seq_rm(lc.llama_get_memory(context), 0, context_tokens, -1)
            start = time.perf_counter()
            for _ in range(batches):
                feed(batch_tokens)
            return batch_tokens * batches / (time.perf_counter() - start)

        feed(context_tokens or min(batch_tokens, WARM_UP_TOKENS))
        return trial

    # Flash attention helps some work on a CPU and hurts other work, so the peer gets the better setting.
    return max((prepare(flash_attention) for flash_attention in (0, 1)), key=lambda trial: trial())


def versions() -> str:
    build = lc.llama_print_system_info().decode().strip()
    return f"ONNX Runtime {onnxruntime.__version__}, NumPy {np.__version__}, llama-cpp-python {lc.__version__}: {build}"
