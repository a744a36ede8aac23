"""Seeded tokenizer files in the many ways that models are saved, for `text_cases.py`."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

Json = dict[str, Any]

WORDS = ["Hi", "the", "there", "user", "assistant", "energy", "is", "INST", "12", "end"]
# Tokens that a file may add. Templates frame turns with the first five.
ADDED = ["<|start|>", "<|end|>", "[INST]", "[/INST]", "<|endoftext|>", "<think>", "</think>", "<pad>", "<img>", "Joule"]
NAMES = ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "mask_token", "eot_token"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
CLASSES = {
    "bytes": ["GPT2Tokenizer", "GPT2TokenizerFast", "Qwen2Tokenizer", "GPTNeoXTokenizer", "LlamaTokenizerFast"],
    "prepend": ["LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"],
    "metaspace": ["LlamaTokenizer", "LlamaTokenizerFast"],
    "unigram": [],
}


def byte_pairs(alphabet: list[str], space: str) -> Json:
    """A BPE model that knows `WORDS`, with and without a space before them."""
    vocabulary = {piece: index for index, piece in enumerate(alphabet)}
    merges = []
    for word in [prefix + word for word in WORDS for prefix in (space, "")] + [space * 2]:
        for end in range(2, len(word) + 1):
            if word[:end] not in vocabulary:
                vocabulary[word[:end]] = len(vocabulary)
                merges.append([word[: end - 1], word[end - 1]])
    return {"type": "BPE", "vocab": vocabulary, "merges": merges}


def pipeline(kind: str, rng: random.Random) -> Json:
    """A `tokenizer.json` without added tokens."""
    special = ["<unk>", "<s>", "</s>"]
    if kind == "bytes":
        digits = {"type": "Digits", "individual_digits": True}
        return {
            "model": byte_pairs(special + sorted(ByteLevel.alphabet()), "Ġ"),
            "normalizer": rng.choice([None, {"type": "NFC"}, {"type": "NFKC"}]),
            "pre_tokenizer": rng.choice([BYTE_LEVEL, {"type": "Sequence", "pretokenizers": [digits, BYTE_LEVEL]}]),
            "decoder": BYTE_LEVEL,
        }
    letters = ["▁", *map(chr, range(33, 127))]
    scheme = rng.choice(["first", "always"])
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": kind == "unigram"}
    if kind == "unigram":
        pieces = [[piece, -2.0] for piece in special + letters + ["▁" + word for word in WORDS]]
        model = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
        return {"model": model, "pre_tokenizer": metaspace, "decoder": metaspace}
    model = byte_pairs(special + [f"<0x{byte:02X}>" for byte in range(256)] + letters, "▁")
    prepend = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    return {
        "model": model | {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
        "normalizer": {"type": "Sequence", "normalizers": prepend} if kind == "prepend" else None,
        "pre_tokenizer": None if kind == "prepend" else metaspace,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def flagged(content: str, rng: random.Random) -> Json:
    flags = {flag: rng.random() < 0.2 for flag in ["single_word", "lstrip", "rstrip", "normalized"]}
    return {"content": content, **flags, "special": content not in ADDED[5:7] and rng.random() < 0.7}


def some(items: list[str], rng: random.Random, share: float) -> list[str]:
    return [item for item in items if rng.random() < share]


def named_tokens(rng: random.Random, form: Json) -> Json:
    """Some of `NAMES`, each as a text or as an object that also has the fields of `form`."""
    contents = {name: rng.choice(["<s>", "</s>", "<|end|>", "<|endoftext|>", "<pad>"]) for name in NAMES}
    contents["unk_token"] = "<unk>"
    return {
        name: flagged(contents[name], rng) | form if rng.random() < 0.3 else contents[name]
        for name in some(NAMES, rng, 0.4)
    }


def start_token() -> Json:
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
    }


def tokenizer_config(kind: str, ids: dict[str, int], rng: random.Random) -> Json:
    settings = named_tokens(rng, {"__type": "AddedToken"})
    options: dict[str, list[Any]] = {
        "tokenizer_class": ["PreTrainedTokenizerFast", "TokenizersBackend", *CLASSES[kind] * 2],
        "added_tokens_decoder": [{str(ids[token]): flagged(token, rng) for token in some(list(ids), rng, 0.9)}],
        "legacy": [True, False],
        "add_prefix_space": [True, False] if kind == "bytes" else [True, False, None],
        "add_bos_token": [True, False],
        "add_eos_token": [True, False],
        "additional_special_tokens": [some(ADDED[:5], rng, 0.4)],
        "extra_special_tokens": [{}, {"image_token": "<img>"}, some(ADDED[:5], rng, 0.4)],
        "clean_up_tokenization_spaces": [kind != "unigram"],
        "split_special_tokens": [False] * 9 + [kind != "unigram"],
        "pad_token": [None, "<pad>"],
    }
    shares = {"tokenizer_class": 0.85, "extra_special_tokens": 0.3, "pad_token": 0.2}
    return settings | {
        name: rng.choice(values) for name, values in options.items() if rng.random() < shares.get(name, 0.5)
    }


def write_tokenizer(folder: Path, model_type: str, rng: random.Random) -> None:
    # These families' own classes apply even to a tokenizer that names none.
    kinds = {"qwen2": "bytes", "qwen3": "bytes", "gemma3_text": "prepend"}
    kind = kinds.get(model_type) or rng.choice(list(CLASSES))
    tokenizer = pipeline(kind, rng)
    ids = {"<unk>": 0, "<s>": 1, "</s>": 2}
    ids |= {token: len(tokenizer["model"]["vocab"]) + index for index, token in enumerate(ADDED)}
    own = list(ids)[: rng.randrange(len(ids) + 1)]
    tokenizer["added_tokens"] = [{"id": ids[token], **flagged(token, rng)} for token in own]
    tokenizer["post_processor"] = rng.choice([None, start_token()])
    files = {"tokenizer.json": tokenizer}
    if rng.random() < 0.9:
        files["tokenizer_config.json"] = tokenizer_config(kind, ids, rng)
    if rng.random() < 0.6:
        lists = some(["additional_special_tokens", "extra_special_tokens"], rng, 0.3)
        files["special_tokens_map.json"] = named_tokens(rng, {}) | {name: some(ADDED[:5], rng, 0.4) for name in lists}
    if rng.random() < 0.5:
        files["added_tokens.json"] = {token: ids[token] for token in some(ADDED, rng, 0.8)}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, sort_keys=True))
