"""Writes model/tests/data: for each family a small seeded model, and the logits that transformers gives it.

    pip install numpy torch transformers
    python tools/numerics/families.py

A file holds the recipe of each tensor, not its values; model/tests/it/checkpoint.rs makes the same values from it.
The models have the outliers that trouble integer arithmetic in real ones: three residual channels over 1,000 times
the rest, key and query biases in the hundreds (Qwen2), head-norm gains 64 times the rest (Qwen3), and gains in the
thousands after a block, which take the residual stream beyond float16 (Gemma 3).
"""

import json
import tempfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM

DATA = Path(__file__).resolve().parents[2] / "model/tests/data"
LONG_TOKENS = [(7 * position * position + 11 * position + position // 37 + 3) % 37 for position in range(3000)]
TOKENS = LONG_TOKENS[:32]
OUTLIER_CHANNELS = [5, 70, 101]
COMMON = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 40,
    "max_position_embeddings": 4096,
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
NO_SPECIAL_IDS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + pair / 4 for pair in range(24)],
    "long_factor": [1.0 + 2 * pair for pair in range(24)],
}
GEMMA_3 = {
    "model_type": "gemma3_text",
    "head_dim": 64,
    "query_pre_attn_scalar": 64,
    "sliding_window": 12,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama3": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA_3_ROPE, "rms_norm_eps": 1e-5},
    "mistral": {"model_type": "mistral", "head_dim": 64, "sliding_window": len(TOKENS), "rms_norm_eps": 1e-5},
    "qwen2": {"model_type": "qwen2", "hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": {"model_type": "qwen3", "head_dim": 128, "tie_word_embeddings": True},
    "qwen3_yarn": {
        "model_type": "qwen3",
        "head_dim": 64,
        "rope_theta": 1e4,
        "rope_scaling": {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256},
    },
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": True, **NO_SPECIAL_IDS},
    "phi4": {"model_type": "phi3", "rope_theta": 250_000.0, "rms_norm_eps": 1e-5, **NO_SPECIAL_IDS},
    "phi4_mini": {
        "model_type": "phi3",
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "partial_rotary_factor": 0.75,
        "rope_theta": 1e4,
        "rope_scaling": LONG_ROPE,
        "max_position_embeddings": 131_072,
        "original_max_position_embeddings": 2048,
        "sliding_window": 262_144,
        "tie_word_embeddings": True,
        **NO_SPECIAL_IDS,
    },
    "gemma3": GEMMA_3,
    # As in the 27B, the scores' divisor is not the head size.
    "gemma3_multimodal": GEMMA_3 | {"head_dim": 256, "query_pre_attn_scalar": 168, "sliding_window": 1024},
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
    repeats_first_half: bool = False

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
        if self.repeats_first_half:
            values[len(values) // 2 :] = values[: len(values) // 2]
        return values


def gemma_gain(name: str, shape: list[int], seed: int) -> Recipe:
    """The norms after a block set the size of the residual stream, and those before one bring it back."""
    if "q_norm" in name or "k_norm" in name:
        return Recipe(shape, seed, (-3, -2), {shape[0] - 1: 3})
    if "layers.0.post_feedforward" in name:
        return Recipe(shape, seed, (7, 7), dict.fromkeys(OUTLIER_CHANNELS, 6), OUTLIER_CHANNELS)
    if "post_" in name:
        return Recipe(shape, seed, (3, 4))
    if "layers.0.input" in name or "layers.0.pre_" in name:
        return Recipe(shape, seed, (-3, -2))
    return Recipe(shape, seed, (7, 8), dict.fromkeys(OUTLIER_CHANNELS, -9))


def recipe(name: str, shape: list[int], seed: int, head_dim: int, model_type: str) -> Recipe:
    def slow_rows(power: int) -> dict[int, int]:
        return {end + channel: power for end in range(head_dim, shape[0] + 1, head_dim) for channel in SLOW_CHANNELS}

    is_gemma = model_type == "gemma3_text"
    if "vision_tower" in name or "multi_modal_projector" in name:
        return Recipe(shape, seed, (-6, -3))
    if len(shape) == 2:
        matrix = Recipe(shape, seed, (-6, -3) if shape[1] < 256 else (-7, -4))
        # Real outliers are steady from token to token. An up projection equal to the gate's makes every
        # product positive, and positive rows of the down projection add those up.
        if "layers.0.mlp.up_proj" in name:
            matrix.seed -= 1
        elif "layers.0.mlp.gate_up_proj" in name:
            matrix.repeats_first_half = True
        elif "layers.0.mlp.down_proj" in name:
            matrix.row_powers = dict.fromkeys(OUTLIER_CHANNELS, 3 if is_gemma else 8)
            matrix.positive_rows = OUTLIER_CHANNELS
        elif model_type == "qwen2" and "k_proj" in name:
            # A channel that is mostly bias varies little, or it alone would decide every score.
            matrix.row_powers = slow_rows(-6)
        return matrix
    if is_gemma:
        return gemma_gain(name, shape, seed)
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


def saved_names(model: Any) -> dict[str, str]:
    """What a checkpoint calls each parameter, found by saving the model with each one's number in it."""
    parameters = dict(model.named_parameters())
    for number, tensor in enumerate(parameters.values()):
        tensor.fill_(number)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with safe_open(Path(folder) / "model.safetensors", "pt") as file:
            saved = file.keys()
            return {list(parameters)[int(file.get_tensor(name).max())]: name for name in saved}


def rows(logits: torch.Tensor) -> str:
    return ",\n".join(f"[{','.join(f'{logit:.3f}' for logit in row)}]" for row in logits.tolist())


def write(family: str, config: dict[str, Any]) -> None:
    model_type = config["model_type"]
    if family.endswith("multimodal"):
        config = {
            "model_type": "gemma3",
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": config,
            "vision_config": VISION | {"patch_size": 8, "vision_use_head": False},
            "mm_tokens_per_image": 4,
        }
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    model = AutoModelForCausalLM.from_config(settings, dtype=torch.float32, attn_implementation="eager").eval()
    head_dim = model.get_decoder().layers[0].self_attn.head_dim
    names = saved_names(model)
    recipes = {}
    for seed, (name, tensor) in enumerate(model.named_parameters()):
        recipes[names[name]] = recipe(name, list(tensor.shape), seed, head_dim, model_type)
        tensor.copy_(torch.from_numpy(recipes[names[name]].values()))
    output = model(torch.tensor([TOKENS]), output_hidden_states=True)
    long_logits = model(torch.tensor([LONG_TOKENS])).logits[0, -len(TOKENS) :]

    sizes = output.hidden_states[1][0].square().mean(0).sqrt()
    ratio = float(sizes[OUTLIER_CHANNELS].min() / sizes.median())
    print(f"{family}: the outliers are at least {ratio:.0f} times the median one, up to {sizes.max():.0f}")
    assert ratio > 1000

    tensors = ",\n".join(f"{json.dumps(name)}: {json.dumps(asdict(each))}" for name, each in recipes.items())
    parts = [
        f'"config": {json.dumps(config)}',
        f'"tensors": {{\n{tensors}\n}}',
        f'"tokens": {TOKENS}',
        f'"logits": [\n{rows(output.logits[0])}\n]',
        f'"last_logits_of_long_text": [\n{rows(long_logits)}\n]',
    ]
    (DATA / f"{family}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    with torch.no_grad():
        for family, changes in FAMILIES.items():
            write(family, COMMON | changes)
