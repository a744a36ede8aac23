"""Compares joulemux's integer logits with transformers' float32 ones, and fails beyond the bounds.

    pip install numpy torch transformers
    python tools/numerics/evaluate.py HuggingFaceTB/SmolLM2-135M-Instruct

With --gguf, the bound is 1.1 times llama.cpp's KL on that file, which should be the same model in Q8_0.
With --same-file too, joulemux runs that file, of any type.
The tokens come from the interpreter's standard library (3.11 for the figures in docs/models.md),
so compare the printed token digest before comparing figures.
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
from numpy.typing import NDArray
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

MAX_PERPLEXITY_CHANGE = 0.006
MAX_MEAN_KL_NATS = 0.003
MAX_SHARE_OF_PEER_KL = 1.1
REPOSITORY = Path(__file__).resolve().parents[2]


def token_sequences(model: str, tokens: int) -> list[list[int]]:
    """Prose, code and a licence."""
    library = Path(sysconfig.get_path("stdlib"))
    sources = [
        (topics["execmodel"], tokens // 2),
        ((library / "json/decoder.py").read_text()[2000:], tokens // 4),
        ((library / "LICENSE.txt").read_text(), tokens // 4),
    ]
    file = Path(model) / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(model)
    return [tokenizer.encode(text).ids[:count] for text, count in sources]


def run(command: list[str], sequences: list[list[int]]) -> bytes:
    return subprocess.run(command, input=json.dumps(sequences).encode(), stdout=subprocess.PIPE, check=True).stdout


def float_logits(model: str, sequences: list[list[int]]) -> torch.Tensor:
    float_model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return torch.cat([float_model(torch.tensor([ids])).logits[0] for ids in sequences])


def short_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def compare(
    name: str, logits: NDArray[np.floating], expected_logits: torch.Tensor, sequences: list[list[int]]
) -> tuple[float, float]:
    """Prints how close the logits are, and returns the change of perplexity and the mean KL."""
    next_tokens = [token for ids in sequences for token in [*ids[1:], None]]
    kl, same_top, loss, float_loss = [], [], [], []
    for row, expected_row, token in zip(
        logits.reshape(len(next_tokens), -1), expected_logits, next_tokens, strict=True
    ):
        actual, expected = torch.tensor(row).double().log_softmax(-1), expected_row.double().log_softmax(-1)
        kl.append(float((expected.exp() * (expected - actual)).sum()))
        same_top.append(bool(expected.argmax() == actual.argmax()))
        if token is not None:
            loss.append(-float(actual[token]))
            float_loss.append(-float(expected[token]))

    perplexity, float_perplexity = np.exp(np.mean(loss)), np.exp(np.mean(float_loss))
    change = perplexity / float_perplexity - 1
    print(f"{name}: perplexity {perplexity:.4f} against {float_perplexity:.4f} in float32 ({100 * change:+.2f}%)")
    print(f"{name}: mean KL {np.mean(kl):.6f} nats, same top token {100 * np.mean(same_top):.2f}%")
    return float(change), float(np.mean(kl))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="how many tokens to compare (default: 2048)")
    parser.add_argument("--program", help="a built `logits` example, in place of running cargo")
    parser.add_argument("--gguf", help="the model for llama.cpp")
    parser.add_argument("--same-file", action="store_true", help="joulemux runs the GGUF file too")
    parser.add_argument("--gguf-python", default=sys.executable, help="an interpreter that has llama-cpp-python")
    args = parser.parse_args()

    sequences = token_sequences(args.model, args.tokens)
    manifest = str(REPOSITORY / "model/Cargo.toml")
    cargo = ["cargo", "run", "--quiet", "--release", "--manifest-path", manifest, "--example", "logits"]
    program = [args.program] if args.program else cargo
    logits_q16 = run([*program, args.gguf if args.same_file else args.model], sequences)
    tokens = np.concatenate(sequences).astype("<i4")
    print("tokens", short_digest(tokens.tobytes()), "logits", short_digest(logits_q16), flush=True)

    expected = float_logits(args.model, sequences)
    change, kl = compare("joulemux", np.frombuffer(logits_q16, "<i4") / 65536, expected, sequences)
    if not args.gguf:
        return 0 if abs(change) <= MAX_PERPLEXITY_CHANGE and kl <= MAX_MEAN_KL_NATS else 1
    peer_logits = run([args.gguf_python, str(Path(__file__).with_name("gguf_logits.py")), args.gguf], sequences)
    _, peer_kl = compare("llama.cpp", np.frombuffer(peer_logits, np.float32), expected, sequences)
    return 0 if kl <= MAX_SHARE_OF_PEER_KL * peer_kl else 1


if __name__ == "__main__":
    sys.exit(main())
