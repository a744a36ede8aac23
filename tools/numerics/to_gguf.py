"""Writes a Hugging Face model as a GGUF file with its tokenizer and template, for llama.cpp's quantiser.

    python tools/numerics/to_gguf.py FOLDER OUT.gguf

It takes a text-only model of any family that joulemux runs, if its tokenizer is a byte-level BPE. Matrices keep their
float type, and one tensor at a time is in memory.
"""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Json = dict[str, Any]

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
    "phi3": "phi3",
    "gemma3_text": "gemma3",
}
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
    listed: Json = config.get("rope_scaling") or config.get("rope_parameters") or {}
    own: Json = listed.get("full_attention", listed)
    top = {name: config[name] for name in ["rope_theta", "partial_rotary_factor"] if name in config}
    rope = {"rope_theta": 10_000.0, "rope_type": own.get("type", "default"), **top, **own}
    original = config.get("original_max_position_embeddings") or rope.get("original_max_position_embeddings")
    return rope | {"original_max_position_embeddings": original or config["max_position_embeddings"]}


def rope_factors(config: Json) -> dict[str, np.ndarray]:
    """The tensors that say what each pair of channels is slowed by."""
    rope = rope_parameters(config)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{kind}.weight": np.asarray(rope[f"{kind}_factor"], "f4") for kind in ["long", "short"]}
    if rope["rope_type"] != "llama3":
        return {}
    radians = float(rope["rope_theta"]) ** -(np.arange(0, head_size(config), 2) / head_size(config))
    turns = rope["original_max_position_embeddings"] * radians / (2 * np.pi)
    kept_share = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return {"rope_freqs.weight": np.asarray(1 / (kept_share + (1 - kept_share) / rope["factor"]), np.float32)}


def add_rope(out: Any, config: Json) -> None:
    rope = rope_parameters(config)
    kind = rope["rope_type"]
    original_context = rope["original_max_position_embeddings"]
    unwritten = {"attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"} & set(rope)
    if unwritten or kind not in ["default", "llama3", "linear", "yarn", "longrope"]:
        sys.exit(f"these RoPE parameters are not supported: {rope}")
    out.add_rope_dimension_count(int(head_size(config) * rope.get("partial_rotary_factor", 1)))
    out.add_rope_freq_base(rope["rope_theta"])
    if kind in ["linear", "yarn"]:
        out.add_rope_scaling_type(gguf.RopeScalingType(kind))
        out.add_rope_scaling_factor(rope["factor"])
    if kind in ["yarn", "longrope"]:
        out.add_rope_scaling_orig_ctx_len(original_context)
    if kind == "longrope":
        stretch = max(rope.get("factor") or config["max_position_embeddings"] / original_context, 1)
        out.add_rope_scaling_attn_factors(float(np.sqrt(1 + np.log(stretch) / np.log(original_context))))


def add_windows(out: Any, config: Json) -> None:
    if config["model_type"] == "phi3":
        out.add_sliding_window(config.get("sliding_window") or 0)
    if config["model_type"] == "gemma3_text":
        local = (config.get("rope_parameters") or {}).get("sliding_attention", {})
        out.add_sliding_window(config["sliding_window"])
        out.add_sliding_window_pattern(config.get("sliding_window_pattern", 6))
        out.add_rope_freq_base_swa(local.get("rope_theta", config.get("rope_local_base_freq", 10_000.0)))


def add_config(out: Any, config: Json) -> None:
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config.get("num_key_value_heads", config["num_attention_heads"]))
    out.add_key_length(head_size(config))
    out.add_value_length(head_size(config))
    add_rope(out, config)
    add_windows(out, config)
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
    for name, values in factors.items():
        out.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for source, tensor in tensors.items():
        dtype = tensor.dtype if len(tensor.shape) > 1 else "F32"
        size_bytes = int(np.prod(tensor.shape)) * np.dtype(NUMPY_TYPES[dtype]).itemsize
        name = names.get_name(source, try_suffixes=(".weight", ".bias"))
        out.add_tensor_info(name, tensor.shape, NUMPY_TYPES[dtype], size_bytes, gguf.GGMLQuantizationType[dtype])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()

    for values in factors.values():
        out.write_tensor_data(values)
    for source, tensor in tensors.items():
        values = tensor.read() if len(tensor.shape) > 1 else tensor.read_float32()
        if architecture == "gemma3" and source.endswith("norm.weight"):
            values = values + 1
        if architecture in ["llama", "smollm3"] and ("q_proj" in source or "k_proj" in source):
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
