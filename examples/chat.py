"""Streams a chat with OpenAI's SDK, and shows its energy. Start `joulemux serve --model NAME` first."""

import os

from openai import OpenAI

URL = os.environ.get("JOULEMUX_URL", "http://127.0.0.1:7878")

client = OpenAI(base_url=f"{URL}/v1", api_key=os.environ.get("JOULEMUX_TOKEN", "unused"))
stream = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is a joule?"}],
    max_completion_tokens=48,
    stream=True,
    extra_body={"objective": "energy"},
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
    if chunk.usage:
        usage = chunk.usage.to_dict()
        print(f"\n\nsteps: {usage['steps']}\nenergy: {usage['energy']}\nreceipt: {URL}/v1/receipts/{chunk.id}")
