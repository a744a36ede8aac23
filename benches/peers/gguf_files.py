"""A Hugging Face model as a GGUF file, made by llama.cpp's quantiser: `gguf_files.py OWNER/NAME Q4_K_M` prints its path."""

import ctypes
import subprocess
import sys
import tempfile
from pathlib import Path

import llama_cpp as lc
from huggingface_hub import snapshot_download

CACHE = Path.home() / ".cache" / "joulemux-peers"
TO_GGUF = Path(__file__).resolve().parents[2] / "tools" / "numerics" / "to_gguf.py"


def gguf_file(model: str, quantization: str) -> Path:
    """Converts on first use."""
    path = CACHE / f"{model.split('/')[1]}-{quantization}.gguf"
    if path.exists():
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = snapshot_download(model, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        floats, quantized = Path(scratch, "floats.gguf"), Path(scratch, "quantized.gguf")
        subprocess.run([sys.executable, TO_GGUF, folder, floats], check=True)
        params = lc.llama_model_quantize_default_params()
        params.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{quantization}")
        if lc.llama_model_quantize(bytes(floats), bytes(quantized), ctypes.byref(params)) != 0:
            raise RuntimeError(f"llama.cpp cannot quantise {model}")
        quantized.rename(path)
    return path


if __name__ == "__main__":
    print(gguf_file(*sys.argv[1:]))
