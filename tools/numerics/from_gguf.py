"""Dequantises Llama GGUF files with the `gguf` package, as an independent answer for the model crate's tests.

    python tools/numerics/from_gguf.py FILE.gguf...

Beside each it writes `FILE.safetensors`, in float32, with the names and the order of rows that transformers uses.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def dequantise(path: Path) -> None:
    reader = gguf.GGUFReader(path)
    head_size = reader.fields["llama.attention.key_length"].contents()
    tensors = {}
    for tensor in reader.tensors:
        *layer, part, _ = tensor.name.split(".")
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if part in ("attn_q", "attn_k"):
            values = values.reshape(-1, head_size // 2, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        prefix = f"model.layers.{layer[1]}." if layer else ""
        tensors[f"{prefix}{NAMES[part]}.weight"] = np.ascontiguousarray(values, np.float32)
    save_file(tensors, path.with_suffix(".safetensors"))


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        dequantise(Path(argument))
