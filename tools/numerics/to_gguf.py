"""Writes a Hugging Face model as a GGUF file with its tokenizer and template, for llama.cpp's quantiser.

    python tools/numerics/to_gguf.py FOLDER OUT.gguf

It takes Llama, Mistral, Qwen2 and Qwen3 with a byte-level BPE tokenizer. Matrices keep their float type, and one
tensor at a time is in memory.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Json = dict[str, Any]

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
# NumPy has no bfloat16, so its bits travel as integers.
NUMPY_TYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}
# What first appears in a tokenizer's pre-tokenizer decides llama.cpp's name for it.
PRE_TOKENIZERS = [
    ("Digits", "smollm"),
    ("p{Lu}", "tekken"),
    ("p{N}{1,3}", "llama-bpe"),
    ("p{N}", "qwen2"),
    ("ByteLevel", "gpt-2"),
]


@dataclass
class Tensor:
    """Where a tensor lies in a safetensors file."""

    path: Path
    offset: int
    dtype: str
    shape: list[int]

    def read(self) -> np.ndarray:
        count = int(np.prod(self.shape))
        return np.fromfile(self.path, NUMPY_TYPES[self.dtype], count, offset=self.offset).reshape(self.shape)

    def read_float32(self) -> np.ndarray:
        values = self.read()
        return (values.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else values.astype(np.float32)


def read_json(path: Path) -> Json:
    return dict(json.loads(path.read_text())) if path.exists() else {}


def list_tensors(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
        for name, info in header.items():
            if name != "__metadata__" and not name.endswith(".inv_freq"):
                tensors[name] = Tensor(path, 8 + header_bytes + info["data_offsets"][0], info["dtype"], info["shape"])
    return tensors


def head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def rope_parameters(config: Json) -> Json:
    own = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta", 10_000.0), **own}


def rope_factors(config: Json) -> np.ndarray | None:
    """What Llama 3 slows each pair of channels by."""
    rope = rope_parameters(config)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        sys.exit(f"RoPE scaling of type {kind} is not supported")
    radians = float(rope["rope_theta"]) ** -(np.arange(0, head_size(config), 2) / head_size(config))
    turns = rope["original_max_position_embeddings"] * radians / (2 * np.pi)
    kept_share = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (kept_share + (1 - kept_share) / rope["factor"]), np.float32)


def add_config(out: Any, config: Json) -> None:
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    out.add_key_length(head_size(config))
    out.add_value_length(head_size(config))
    out.add_rope_dimension_count(head_size(config))
    out.add_rope_freq_base(rope_parameters(config)["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_vocab_size(config["vocab_size"])


def add_tokenizer(out: Any, folder: Path, vocabulary_size: int) -> None:
    tokenizer = read_json(folder / "tokenizer.json")
    steps = json.dumps(tokenizer.get("pre_tokenizer"))
    if tokenizer["model"]["type"] != "BPE" or "ByteLevel" not in steps:
        sys.exit("only byte-level BPE tokenizers are supported")
    tokens = [f"[PAD{index}]" for index in range(vocabulary_size)]
    types = [gguf.TokenType.UNUSED] * vocabulary_size
    for token, index in tokenizer["model"]["vocab"].items():
        tokens[index] = token
        types[index] = gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", []):
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(next(name for sign, name in PRE_TOKENIZERS if sign in steps))
    out.add_token_list(tokens)
    out.add_token_types(types)
    gguf.SpecialVocab(folder, load_merges=True, n_vocab=vocabulary_size).add_to_gguf(out, quiet=True)


def add_tensors(out: Any, folder: Path, config: Json) -> None:
    architecture = ARCHITECTURES[config["model_type"]]
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    tensors = list_tensors(folder)
    factors = rope_factors(config)
    if factors is not None:
        out.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
    for source, tensor in tensors.items():
        dtype = tensor.dtype if len(tensor.shape) > 1 else "F32"
        size_bytes = int(np.prod(tensor.shape)) * np.dtype(NUMPY_TYPES[dtype]).itemsize
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        out.add_tensor_info(name, tensor.shape, NUMPY_TYPES[dtype], size_bytes, gguf.GGMLQuantizationType[dtype])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()

    if factors is not None:
        out.write_tensor_data(factors)
    for source, tensor in tensors.items():
        values = tensor.read() if len(tensor.shape) > 1 else tensor.read_float32()
        if architecture == "llama" and ("q_proj" in source or "k_proj" in source):
            # Hugging Face turns channel i of a head with i + half, and llama.cpp's Llama turns neighbours.
            values = values.reshape(-1, 2, head_size(config) // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        out.write_tensor_data(values)


def convert(folder: Path, path: Path) -> None:
    config = read_json(folder / "config.json")
    out = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]])
    add_config(out, config)
    add_tokenizer(out, folder, config["vocab_size"])
    add_tensors(out, folder, config)
    out.close()


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
