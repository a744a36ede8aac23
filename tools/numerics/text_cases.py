"""Writes seeded model folders without weights, each with what transformers makes of it in `expected.json`.

    python tools/numerics/text_cases.py OUT COUNT

The model crate's test `transformers` runs this and compares. It needs no PyTorch.
"""

import json
import random
import sys
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

from jinja2 import TemplateError
from tokenizer_folders import ADDED, WORDS, Json, write_tokenizer
from transformers import AutoTokenizer, logging

DATA = Path(__file__).parents[2] / "model/tests/data"
FAMILIES = ["llama3", "llama3", "llama3", "mistral", "qwen2", "qwen3", "smollm3", "phi4", "gemma3"]
DAY = datetime(2025, 3, 5)
PIECES = [
    *WORDS,
    *" " * 8,
    "\n",
    "\r\n",
    "\t",
    "\x1f",
    "é",
    "e\u0301",
    "ﬁ",
    "😀",
    "世界",
    "2025",
    "it's",
    '"',
    " .",
    "a<b>",
    "[",
    "&",
]


def text(rng: random.Random, pieces: list[str]) -> str:
    return "".join(rng.choices(pieces, k=rng.randrange(12)))


def conversation(rng: random.Random, spellable: list[str]) -> list[Json]:
    roles = rng.choices(["system", "user", "user", "assistant"], k=rng.randint(1, 4))
    return [{"role": role, "content": text(rng, PIECES + spellable * 2)} for role in roles]


def write_template(folder: Path, source: str, rng: random.Random) -> None:
    settings_path = folder / "tokenizer_config.json"
    if not settings_path.exists() or rng.random() < 0.4:
        (folder / "chat_template.jinja").write_bytes(source.replace("\n", rng.choice(["\n", "\r\n"])).encode())
        source = "a template that the file overrides"
    if settings_path.exists():
        named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": source}]
        settings = json.loads(settings_path.read_text()) | {"chat_template": rng.choice([source, named])}
        settings_path.write_text(json.dumps(settings))


def text_case(tokenizer: Any, rng: random.Random) -> Json:
    prompt = text(rng, PIECES + ADDED + ["<s>", "</s>", "</s>"])
    ids = tokenizer.encode(prompt)
    return {"text": prompt, "ids": ids, "decoded": tokenizer.decode(ids, skip_special_tokens=True)}


def chat_case(tokenizer: Any, rng: random.Random) -> Json:
    # A special token in a message is where joulemux differs on purpose, so these hold only other added tokens.
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    messages = conversation(rng, [token for token in ["<think>", "</think>"] if token not in special])
    choices: list[Json] = [{}, {"enable_thinking": False}, {"persona": {"a": [1, "<b>"], "b": None}}]
    switches = rng.choice(choices)
    case = {"messages": messages, "switches": switches | {"date": DAY.date().isoformat()}}
    options = {"add_generation_prompt": True, "return_dict": False, **switches}
    try:
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    except TemplateError as error:
        return case | {"error": str(error)}
    return case | {"prompt": prompt, "ids": tokenizer.apply_chat_template(messages, **options)}


def write_case(folder: Path, seed: int, templates: list[str]) -> None:
    rng = random.Random(seed)
    family = rng.choice(FAMILIES)
    config = json.loads((DATA / f"{family}.json").read_text())["config"]
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["model_type"], rng)
    template = templates[seed % len(templates)]
    write_template(folder, template, rng)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = {
        "family": family,
        "template": template,
        "eos_token_id": tokenizer.eos_token_id,
        "texts": [text_case(tokenizer, rng) for _ in range(12)],
        "chats": [chat_case(tokenizer, rng) for _ in range(6)],
    }
    (folder / "expected.json").write_text(json.dumps(expected))


def main() -> None:
    out, count = Path(sys.argv[1]), int(sys.argv[2])
    logging.set_verbosity_error()
    expressions = (DATA / "expressions.txt").read_text().splitlines()
    whole = [path.read_text() for path in sorted((DATA / "templates").iterdir())]
    templates = expressions + whole * (len(expressions) // len(whole))
    with patch("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: DAY)):
        for seed in range(count):
            write_case(out / str(seed), seed, templates)


if __name__ == "__main__":
    main()
