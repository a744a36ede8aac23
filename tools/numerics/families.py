"""Writes model/tests/data: for each family a small seeded model, and the logits that transformers gives it.

    pip install numpy torch transformers
    python tools/numerics/families.py

A file holds the recipe of each tensor, not its values; model/tests/it/checkpoint.rs makes the same values from it.
The models have the outliers that trouble integer arithmetic in real ones: three residual channels over 1,000 times
the rest, key and query biases in the hundreds (Qwen2), and head-norm gains 64 times the rest (Qwen3).
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM

DATA = Path(__file__).resolve().parents[2] / "model/tests/data"
TOKENS = [(7 * position * position + 11 * position + 3) % 37 for position in range(32)]
OUTLIER_CHANNELS = [5, 70, 101]
COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 40,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
# Within 32 positions this leaves one pair of channels as it is, blends four, and slows the rest.
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama3": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA_3_ROPE, "rms_norm_eps": 1e-5},
    "mistral": {"model_type": "mistral", "head_dim": 64, "sliding_window": len(TOKENS), "rms_norm_eps": 1e-5},
    "qwen2": {"model_type": "qwen2", "hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
}
# Where Qwen's outliers lie within a head: among the channels that RoPE turns slowest.
SLOW_CHANNELS = [-1, -2, -4]


@dataclass
class Recipe:
    """Random signs and mantissas, with exponents in a range. Some rows are then multiplied by a power of two."""

    shape: list[int]
    seed: int
    exponents: tuple[int, int]
    row_powers: dict[int, int] = field(default_factory=dict)
    positive_rows: list[int] = field(default_factory=list)

    def values(self) -> NDArray[np.float32]:
        """`random::floats` of the kernels crate, cut to bf16."""
        z = np.uint64(self.seed) + np.arange(1, np.prod(self.shape) + 1, dtype=np.uint64) * np.uint64(
            0x9E3779B97F4A7C15
        )
        z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
        z ^= z >> 31
        least, most = self.exponents
        exponent = least + 127 + (z >> 32) % (most - least + 1)
        bits: NDArray[np.uint32] = ((z & 0x807F0000) | (exponent << 23)).astype(np.uint32)
        values = bits.view(np.float32).reshape(self.shape)
        values[self.positive_rows] = np.abs(values[self.positive_rows])
        for row, power in self.row_powers.items():
            values[row] *= 2.0**power
        return values


def recipe(name: str, shape: list[int], seed: int, head_dim: int, has_biases: bool) -> Recipe:
    def slow_rows(power: int) -> dict[int, int]:
        return {end + channel: power for end in range(head_dim, shape[0] + 1, head_dim) for channel in SLOW_CHANNELS}

    if len(shape) == 2:
        matrix = Recipe(shape, seed, (-6, -3) if shape[1] < 256 else (-7, -4))
        # Real outliers are steady from token to token. An up projection equal to the gate's makes every
        # product positive, and positive rows of the down projection add those up.
        if "layers.0.mlp.up_proj" in name:
            matrix.seed -= 1
        elif "layers.0.mlp.down_proj" in name:
            matrix.row_powers, matrix.positive_rows = dict.fromkeys(OUTLIER_CHANNELS, 8), OUTLIER_CHANNELS
        elif has_biases and "k_proj" in name:
            # A channel that is mostly bias varies little, or it alone would decide every score.
            matrix.row_powers = slow_rows(-6)
        return matrix
    vector = Recipe(shape, seed, (-1, 0))
    if name.endswith(("k_proj.bias", "q_proj.bias")):
        vector.row_powers = slow_rows(8)
    elif "k_norm" in name:
        vector.row_powers = slow_rows(6)
    elif "q_norm" in name:
        vector.row_powers = slow_rows(-6)
    elif "norm" in name and "layers.0" not in name:
        # The outliers set the length of the residual, so the gains bring the other channels back.
        vector.exponents = (6, 7) if shape[0] < 256 else (5, 6)
        vector.row_powers = dict.fromkeys(OUTLIER_CHANNELS, -8)
    return vector


def write(family: str, config: dict[str, Any]) -> None:
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, attn_implementation="eager").eval()
    head_dim, has_biases = model.model.layers[0].self_attn.head_dim, config["model_type"] == "qwen2"
    recipes = {}
    with torch.no_grad():
        for seed, (name, tensor) in enumerate(model.named_parameters()):
            recipes[name] = recipe(name, list(tensor.shape), seed, head_dim, has_biases)
            tensor.copy_(torch.from_numpy(recipes[name].values()))
        output = model(torch.tensor([TOKENS]), output_hidden_states=True)

    sizes = output.hidden_states[1][0].square().mean(0).sqrt()
    ratio = float(sizes[OUTLIER_CHANNELS].min() / sizes.median())
    print(f"{family}: the outlier channels are at least {ratio:.0f} times the median one")
    assert ratio > 1000

    tensors = ",\n".join(f"{json.dumps(name)}: {json.dumps(asdict(each))}" for name, each in recipes.items())
    logits = ",\n".join(f"[{','.join(f'{logit:.3f}' for logit in row)}]" for row in output.logits[0].tolist())
    parts = [f'"config": {json.dumps(config)}', f'"tensors": {{\n{tensors}\n}}', f'"tokens": {TOKENS}']
    (DATA / f"{family}.json").write_text("{\n" + ",\n".join([*parts, f'"logits": [\n{logits}\n]']) + "\n}\n")


if __name__ == "__main__":
    for family, changes in FAMILIES.items():
        write(family, COMMON | changes)
