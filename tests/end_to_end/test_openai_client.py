"""The official client against `ekiden serve` on a real model."""

import openai
import pytest
import transformers

from tests.support.models import SMOLLM

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM, "temperature": 0}


@pytest.fixture(scope="module")
def tokenizer(smollm_folder):
    return transformers.AutoTokenizer.from_pretrained(smollm_folder)


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(SMOLLM, 4096)]
    assert client.models.retrieve(SMOLLM).id == SMOLLM
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=QUESTION)


def test_chat_streams_the_answer_that_it_gives_whole(client):
    whole = client.chat.completions.create(messages=QUESTION, **GREEDY)
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(messages=QUESTION, **options, **GREEDY)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + ["stop"]
    assert {(chunk.id, chunk.created, chunk.usage) for chunk in chunks} == {(last.id, last.created, None)}
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Answer in 日本語.\n"}]])
def test_chat_prompts_equal_transformers_token_for_token(client, tokenizer, system):
    history = [*system, *QUESTION, {"role": "assistant", "content": " Paris 🎽"}]
    expected = tokenizer.apply_chat_template(
        [*history, {"role": "user", "content": "Sure?"}], add_generation_prompt=True
    )
    messages = [*history, {"role": "user", "content": [{"type": "text", "text": "Sure?"}]}]
    reply = client.chat.completions.create(
        messages=messages, max_completion_tokens=1, extra_body={"return_token_ids": True}, **GREEDY
    )
    assert reply.prompt_token_ids == expected["input_ids"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(reply.prompt_token_ids), 1)


def test_chat_logprobs_spell_the_text_across_split_characters(client):
    messages = [
        {"role": "user", "content": "Repeat: " + "駅伝" * 9},
        {"role": "assistant", "content": "駅伝" * 3 + "駅"},
    ]
    extra = {"continue_final_message": True, "add_generation_prompt": False, "min_tokens": 11}
    options = {
        "messages": messages,
        "max_tokens": 11,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": extra,
        **GREEDY,
    }
    whole = client.chat.completions.create(**options).choices[0]
    entries = whole.logprobs.content
    assert "駅" in whole.message.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == whole.message.content
    assert all(len(entry.top_logprobs) == 2 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)
    with client.chat.completions.stream(**options) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot.choices[0]
    assert (streamed.message.content, streamed.logprobs.content) == (whole.message.content, entries)


def test_the_four_prompt_forms_agree(client, tokenizer):
    texts = ["Once upon a", "def add(a, b):"]
    ids = [tokenizer.encode(text) for text in texts]

    def complete(prompt):
        return [choice.text for choice in client.completions.create(prompt=prompt, max_tokens=5, **GREEDY).choices]

    assert complete(texts) == complete(ids) == complete(texts[0]) + complete(ids[1])


def test_seeded_choices_repeat_and_are_numbered_by_prompt(client):
    options = {
        "model": SMOLLM,
        "prompt": ["Once upon a", "My cat"],
        "n": 3,
        "seed": 5,
        "extra_body": {"min_tokens": 16},
    }
    whole = client.completions.create(**options)
    assert [choice.index for choice in whole.choices] == list(range(6))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 6 * 16)
    streamed = [""] * 6
    for chunk in client.completions.create(stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in whole.choices]
    assert len(set(streamed)) == 6


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_every_prompt_token_with_a_warm_cache_too(client, max_tokens):
    prompt = "An ekiden is a long-distance relay race, in which runners hand on a sash instead of a baton."
    cold, warm = (
        client.completions.create(prompt=prompt, echo=True, logprobs=1, max_tokens=max_tokens, **GREEDY)
        for _ in range(2)
    )
    (choice,) = cold.choices
    logprobs = choice.logprobs
    assert warm.choices == cold.choices
    assert choice.text.startswith(prompt)
    assert "".join(logprobs.tokens) == choice.text
    assert len(logprobs.token_logprobs) == cold.usage.prompt_tokens + max_tokens
    assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
    for index, token in enumerate(logprobs.tokens[1:], 1):
        assert choice.text.startswith(token, logprobs.text_offset[index])
        assert logprobs.top_logprobs[index][token] == logprobs.token_logprobs[index]


def test_a_stop_string_that_spans_tokens_is_cut_and_never_streamed(client):
    options = {"prompt": "1, 2, 3, 4,", "max_tokens": 40, **GREEDY}
    full = client.completions.create(**options).choices[0].text
    stopped = client.completions.create(stop=["never", "6, 7"], **options)
    (choice,) = stopped.choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (full[: full.index("6, 7")], "stop", "6, 7")
    assert stopped.usage.completion_tokens == 8
    chunks = client.completions.create(stop="6, 7", stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text
