"""The official OpenAI SDK against a service with SmolLM2-135M-Instruct. `.ci/examples` starts one and runs this."""

import json
import math
import os
import unittest

import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]

# From transformers, in float32.
# fmt: off
TEMPLATED_QUESTION = [
    1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712, 8182,
    2, 198, 1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198,
]
# fmt: on
SCORED_IDS = [504, 3575, 282, 4649, 314, 7042, 28, 284, 338, 282, 7158, 314, 7268, 30]
SCORED_LOGPROBS = [-10.72, -1.05, -1.98, -1.27, -0.76, -0.87, -2.77, -9.37, -3.88, -1.96, -0.06, -0.29, -0.09]

client = openai.OpenAI(base_url=os.environ["JOULEMUX_URL"] + "/v1", api_key="unused", max_retries=0)


def chat(**fields):
    return client.chat.completions.create(**{"model": MODEL, "messages": QUESTION, "max_tokens": 24, **fields})


def fetch(path):
    return client.get(path, cast_to=object)


class Chat(unittest.TestCase):
    def test_models(self):
        self.assertEqual([model.id for model in client.models.list()], [MODEL])
        self.assertEqual(client.models.retrieve(MODEL).max_model_len, 8192)

    def test_the_template_frames_the_question_and_the_end_token_stops_the_answer(self):
        answer = chat(temperature=0, max_tokens=None)
        ChatCompletion.model_validate(answer.to_dict())
        self.assertEqual(answer.choices[0].message.content, "The capital of France is Paris.")
        self.assertEqual(answer.choices[0].finish_reason, "stop")
        self.assertEqual(fetch(f"/jobs/{answer.id}/transcript")["prompt"], TEMPLATED_QUESTION)
        self.assertGreater(answer.usage.energy["above_idle_uj"], 0)
        self.assertIn("dsseEnvelope", fetch(f"/receipts/{answer.usage.receipt_id}"))

    def test_an_answer_can_be_sent_back_and_its_rows_are_reused(self):
        first = chat(temperature=0)
        second = chat(messages=[*QUESTION, first.choices[0].message, {"role": "user", "content": "And of Italy?"}])
        self.assertGreaterEqual(second.usage.prompt_tokens_details.cached_tokens, first.usage.prompt_tokens)

    def test_a_stream_equals_the_whole_and_keeps_its_usage(self):
        fields = {"seed": 7, "logprobs": True, "top_logprobs": 3, "temperature": 0.7, "stop": [",", "."]}
        whole = chat(**fields)
        for options in ({}, {"stream_options": {"include_usage": True}}):
            with client.chat.completions.stream(model=MODEL, messages=QUESTION, **fields, **options) as stream:
                chunks = [event.chunk for event in stream if event.type == "chunk"]
                final = stream.get_final_completion()
            for chunk in chunks:
                ChatCompletionChunk.model_validate(chunk.to_dict())
            self.assertEqual(chunks[1].fabric, "cpu")
            self.assertEqual(final.choices[0].message.content, whole.choices[0].message.content)
            self.assertEqual(final.choices[0].logprobs.to_dict(), whole.choices[0].logprobs.to_dict())
            self.assertEqual((final.usage.digest, final.usage.receipt_id), (whole.usage.digest, final.id))
            self.assertGreater(final.usage.energy["above_idle_uj"], 0)

    def test_seeds_limits_and_stops(self):
        digests = [chat(seed=seed, temperature=2, max_tokens=6).usage.digest for seed in (1, 1, 2)]
        self.assertEqual([digest == digests[0] for digest in digests], [True, True, False])
        short = chat(temperature=0, max_tokens=None, max_completion_tokens=2).choices[0]
        self.assertEqual((short.message.content, short.finish_reason), ("The capital", "length"))
        chunks = chat(temperature=0, stop=["al of Spain", "f Fra"], stream=True)
        self.assertEqual("".join(chunk.choices[0].delta.content or "" for chunk in chunks), "The capital o")

    def test_refusals_are_typed_and_name_their_field(self):
        for stream in (False, True):
            with self.assertRaises(openai.UnprocessableEntityError) as caught:
                chat(n=2, stream=stream)
            self.assertEqual((caught.exception.code, caught.exception.param), ("invalid", "n"))
            with self.assertRaises(openai.NotFoundError):
                chat(model="other", stream=stream)

    def test_a_prompt_over_the_context_is_a_bad_request(self) -> None:
        with self.assertRaisesRegex(openai.BadRequestError, "maximum context length is 8192 tokens") as caught:
            chat(max_tokens=8192)
        self.assertEqual((caught.exception.code, caught.exception.param), ("context_length_exceeded", "messages"))

    def test_an_answer_that_is_not_stored_carries_its_transcript(self) -> None:
        answer = chat(store=False, max_tokens=2)
        self.assertEqual(json.loads(answer.usage.transcript)["prompt"], TEMPLATED_QUESTION)
        with self.assertRaises(openai.NotFoundError):
            fetch(f"/jobs/{answer.id}/transcript")

    def test_a_cancelled_stream_raises(self):
        stream = chat(max_tokens=8000, stream=True, extra_body={"ignore_eos": True})
        client.delete(f"/jobs/{next(stream).id}", cast_to=object)
        with self.assertRaisesRegex(openai.APIError, "cancelled"):
            list(stream)


class Text(unittest.TestCase):
    def test_scores_are_those_of_transformers(self):
        answer = client.completions.create(model=MODEL, prompt=[SCORED_IDS], max_tokens=0, echo=True, logprobs=1)
        scores = answer.choices[0].logprobs
        self.assertEqual(answer.choices[0].text, "The capital of France is Paris, and that of Italy is Rome.")
        self.assertIsNone(scores.token_logprobs[0])
        for ours, theirs in zip(scores.token_logprobs[1:], SCORED_LOGPROBS, strict=True):
            self.assertTrue(math.isclose(ours, theirs, abs_tol=0.25), (ours, theirs))

    def test_offsets_point_into_the_echo(self):
        prompt = "<|im_start|>Ünï 😀 one, two,"
        choice = client.completions.create(model=MODEL, prompt=prompt, max_tokens=3, echo=True, logprobs=0).choices[0]
        self.assertTrue(choice.text.startswith(prompt))
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            self.assertTrue(token.startswith("bytes:") or choice.text.startswith(token, offset), (token, offset))

    def test_characters_stream_whole(self):
        fields = {"model": MODEL, "prompt": "🦀🦀🦀🦀🦀🦀", "temperature": 0, "max_tokens": 9}
        whole = client.completions.create(**fields)
        Completion.model_validate(whole.to_dict())
        texts = [chunk.choices[0].text for chunk in client.completions.create(**fields, stream=True)]
        self.assertEqual("".join(texts), whole.choices[0].text)
        self.assertEqual(texts[:3], ["", "", "🦀"])


if __name__ == "__main__":
    unittest.main()
