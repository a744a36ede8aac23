"""One Qwen2 attention head with the biases of a real one, against float64, far into a context.

    python tools/numerics/qwen_long.py BINARY

Needs numpy and safetensors. Fails if the top token agrees under 90% of the time at any of the positions tried.
"""

import json
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

Floats = NDArray[np.floating]

WIDTH = 128
VOCABULARY = 256
THETA = 1e4
FIRST_POSITIONS = [64, 2048, 8192, 32_768]
POSITIONS_TRIED = 128
MIN_AGREEMENT = 0.9
# The three pairs of channels that RoPE turns most slowly.
BIASED_CHANNELS = [61, 62, 63, 125, 126, 127]
BIASES = {"q": 116, "k": 404}
LAYER = "model.layers.0."
CONFIG = {
    "model_type": "qwen2",
    "num_hidden_layers": 1,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "rope_theta": THETA,
    "tie_word_embeddings": False,
}


def make_weights(rng: np.random.Generator) -> dict[str, Floats]:
    def matrix(rows: int, scale: float = 1) -> Floats:
        return np.asarray(scale * rng.standard_normal((rows, WIDTH)) / WIDTH**0.5, np.float32)

    weights = {"model.embed_tokens.weight": matrix(VOCABULARY, WIDTH**0.5), "lm_head.weight": matrix(VOCABULARY, 2)}
    for part in "qkvo":
        weights[f"{LAYER}self_attn.{part}_proj.weight"] = matrix(WIDTH, 4 if part == "o" else 1)
    for part in "qkv":
        weights[f"{LAYER}self_attn.{part}_proj.bias"] = np.zeros(WIDTH, np.float32)
    for part in ("gate", "up", "down"):
        weights[f"{LAYER}mlp.{part}_proj.weight"] = np.zeros((WIDTH, WIDTH), np.float32)
    for name in ("model.norm", f"{LAYER}input_layernorm", f"{LAYER}post_attention_layernorm"):
        weights[f"{name}.weight"] = np.ones(WIDTH, np.float32)
    for part, bias in BIASES.items():
        weights[f"{LAYER}self_attn.{part}_proj.bias"][BIASED_CHANNELS] = bias
        weights[f"{LAYER}self_attn.{part}_proj.weight"][BIASED_CHANNELS] /= 64
    return weights


def rope(heads: Floats) -> Floats:
    angles = np.arange(len(heads))[:, None] * THETA ** (-np.arange(WIDTH // 2) / (WIDTH // 2))
    low, high = np.split(heads, 2, 1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin], 1)


def float_top_tokens(weights: dict[str, Floats], tokens: list[int], positions: NDArray[np.int64]) -> list[int]:
    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    queries, keys, values = (
        normed @ weights[f"{LAYER}self_attn.{part}_proj.weight"].T + weights[f"{LAYER}self_attn.{part}_proj.bias"]
        for part in "qkv"
    )
    scores = rope(queries)[positions] @ rope(keys).T / WIDTH**0.5
    scores[np.arange(len(x)) > positions[:, None]] = -np.inf
    shares = np.exp(scores - scores.max(1, keepdims=True))
    mixed = shares / shares.sum(1, keepdims=True) @ values
    residual = x[positions] + mixed @ weights[f"{LAYER}self_attn.o_proj.weight"].T
    return list((residual @ weights["lm_head.weight"].T).argmax(1))


def our_top_tokens(binary: str, weights: dict[str, Floats], tokens: list[int]) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        words = {"type": "WordLevel", "unk_token": "0", "vocab": {str(index): index for index in range(VOCABULARY)}}
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        Path(folder, "tokenizer.json").write_text(json.dumps({"model": words}))
        save_file(weights, f"{folder}/model.safetensors")
        job = {"op": "decode", "model": folder, "prompt": tokens, "max_tokens": 0, "score_prompt": True, "logprobs": 1}
        command = [binary, "serve", "--listen", "127.0.0.1:0", "--data", f"{folder}/data", "--fabric", "cpu"]
        with subprocess.Popen([*command, "--model", folder], stderr=subprocess.PIPE, text=True) as server:
            try:
                url = wait_until_ready(server)
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                response = json.load(opener.open(f"{url}/v1/jobs", json.dumps(job).encode()))
            finally:
                server.kill()
    return [scored["top"][0][0] for scored in response["output"]["logprobs"]]


def wait_until_ready(server: subprocess.Popen[str]) -> str:
    """Returns the service's URL."""
    log = ""
    for line in server.stderr or []:
        log += line
        if line.startswith("ready"):
            return log.split("listening on ")[1].split()[0]
    sys.exit(f"joulemux did not start:\n{log}")


def main(binary: str) -> bool:
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, VOCABULARY, FIRST_POSITIONS[-1] + POSITIONS_TRIED + 1).tolist()
    weights = make_weights(rng)
    ours = np.array(our_top_tokens(binary, weights, tokens))
    agreement = {}
    for first in FIRST_POSITIONS:
        positions = np.arange(first, first + POSITIONS_TRIED)
        agreement[first] = float(np.mean(ours[positions] == float_top_tokens(weights, tokens, positions)))
    print(f"same top token, by position: {agreement}")
    return min(agreement.values()) >= MIN_AGREEMENT


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(0 if main(sys.argv[1]) else 1)
