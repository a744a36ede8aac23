"""llama.cpp's side of evaluate.py: `gguf_logits.py FILE` reads JSON lists of token ids, and writes float32 logits."""

import json
import sys

import llama_cpp as lc
import numpy as np


@lc.llama_log_callback  # type: ignore[untyped-decorator]
def discard_log(_level: int, _text: bytes, _data: object) -> None:
    pass


def main() -> None:
    lc.llama_log_set(discard_log, None)
    lc.llama_backend_init()
    model = lc.llama_model_load_from_file(sys.argv[1].encode(), lc.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {sys.argv[1]}")
    vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
    for ids in json.load(sys.stdin):
        params = lc.llama_context_default_params()
        params.n_ctx = params.n_batch = len(ids)
        # Without flash attention the peer sums its values in float32, which is its more accurate way.
        params.flash_attn_type = 0
        params.n_threads = params.n_threads_batch = 1
        context, batch = lc.llama_init_from_model(model, params), lc.llama_batch_init(len(ids), 0, 1)
        batch.n_tokens = len(ids)
        for position, token in enumerate(ids):
            batch.token[position], batch.pos[position], batch.logits[position] = token, position, True
            batch.n_seq_id[position], batch.seq_id[position][0] = 1, 0
        if lc.llama_decode(context, batch) != 0:
            sys.exit("llama_decode failed")
        sys.stdout.buffer.write(np.ctypeslib.as_array(lc.llama_get_logits(context), (len(ids), vocabulary)).tobytes())
        lc.llama_batch_free(batch)
        lc.llama_free(context)


if __name__ == "__main__":
    main()
