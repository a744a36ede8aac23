"""Compares joulemux's integer logits with transformers' float32 ones, and fails beyond the bounds.

    pip install numpy torch transformers
    python tools/numerics/evaluate.py HuggingFaceTB/SmolLM2-135M-Instruct

The 2,048 tokens come from the interpreter's standard library (3.11 for the figures in
docs/arithmetic.md), so compare the printed token digest before comparing figures.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

MAX_PERPLEXITY_CHANGE = 0.006
MAX_MEAN_KL_NATS = 0.003
REPOSITORY = Path(__file__).resolve().parents[2]


def token_sequences(model: str) -> list[list[int]]:
    """Prose, code and a licence."""
    library = Path(sysconfig.get_path("stdlib"))
    sources = [
        (topics["execmodel"], 1024),
        ((library / "json/decoder.py").read_text()[2000:], 512),
        ((library / "LICENSE.txt").read_text(), 512),
    ]
    file = Path(model) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(model)
    return [tokenizer.encode(text).ids[:count] for text, count in sources]


def integer_logits(model: str, sequences: list[list[int]], program: str | None) -> bytes:
    manifest = str(REPOSITORY / "model/Cargo.toml")
    cargo = ["cargo", "run", "--quiet", "--release", "--manifest-path", manifest, "--example", "logits"]
    command = [*([program] if program else cargo), model]
    return subprocess.run(command, input=json.dumps(sequences).encode(), stdout=subprocess.PIPE, check=True).stdout


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("--program", help="a built `logits` example, in place of running cargo")
    args = parser.parse_args()

    sequences = token_sequences(args.model)
    tokens = np.concatenate(sequences).astype("<i4")
    raw_logits = integer_logits(args.model, sequences, args.program)
    print("tokens", short_digest(tokens.tobytes()), "logits", short_digest(raw_logits), flush=True)

    logits_q16 = np.frombuffer(raw_logits, "<i4").reshape(len(tokens), -1)
    float_model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    kl: list[float] = []
    same_top: list[bool] = []
    loss: list[float] = []
    float_loss: list[float] = []
    for ids, rows in zip(sequences, np.split(logits_q16, np.cumsum([len(s) for s in sequences])[:-1]), strict=True):
        with torch.no_grad():
            expected = float_model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        actual = torch.from_numpy(rows / 65536).log_softmax(-1)
        kl += (expected.exp() * (expected - actual)).sum(-1).tolist()
        same_top += (expected.argmax(-1) == actual.argmax(-1)).tolist()
        loss += (-actual[range(len(ids) - 1), ids[1:]]).tolist()
        float_loss += (-expected[range(len(ids) - 1), ids[1:]]).tolist()

    perplexity, float_perplexity = np.exp(np.mean(loss)), np.exp(np.mean(float_loss))
    change = perplexity / float_perplexity - 1
    print(f"perplexity {perplexity:.4f} against {float_perplexity:.4f} in float32 ({100 * change:+.2f}%)")
    print(f"mean KL {np.mean(kl):.6f} nats, same top token {100 * np.mean(same_top):.2f}%")
    return 0 if abs(change) <= MAX_PERPLEXITY_CHANGE and np.mean(kl) <= MAX_MEAN_KL_NATS else 1


if __name__ == "__main__":
    sys.exit(main())
