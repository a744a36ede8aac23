"""Ranks texts by likelihood, as an evaluation harness does. Start `joulemux serve --model NAME` first."""

import os

from openai import OpenAI

URL = os.environ.get("JOULEMUX_URL", "http://127.0.0.1:7878")

client = OpenAI(base_url=f"{URL}/v1", api_key=os.environ.get("JOULEMUX_TOKEN", "unused"))
completion = client.completions.create(
    model=client.models.list().data[0].id,
    prompt=[f"The capital of France is {city}" for city in ("Paris", "Rome", "Madrid")],
    max_tokens=0,
    echo=True,
    logprobs=0,
)
for choice in completion.choices:
    assert choice.logprobs and choice.logprobs.token_logprobs
    # Nothing comes before the first token, so it has no log-probability.
    print(f"{sum(choice.logprobs.token_logprobs[1:]):9.3f}  {choice.text}")
