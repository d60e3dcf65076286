"""OpenAI's and Anthropic's clients against `ekiden serve` on a real model."""

import contextlib
import typing
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest
import torch
import transformers

from tests.support.models import MINILM, PROSE, SMOLLM
from tests.support.processes import wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMOLLM, "temperature": 0}


@pytest.fixture(scope="module")
def tokenizer(smollm_folder):
    return transformers.AutoTokenizer.from_pretrained(smollm_folder)


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(SMOLLM, 4096), (MINILM, 256)]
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


class City(pydantic.BaseModel, extra="forbid"):
    name: typing.Annotated[str, pydantic.Field(max_length=20)]
    continent: typing.Literal["Europe", "Asia"] | None


def test_parse_gives_a_pydantic_model(client):
    assert (
        client.chat.completions.parse(messages=QUESTION, response_format=City, **GREEDY).choices[0].message.parsed.name
    )
    assert client.responses.parse(input=QUESTION, text_format=City, **GREEDY).output_parsed.name


def test_a_tool_round_trip_on_a_model_that_knows_no_tools(client):
    options = {"tools": [openai.pydantic_function_tool(City)], **GREEDY}
    message = client.chat.completions.parse(messages=QUESTION, tool_choice="required", **options).choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, City)
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "Paris"}]
    assert (
        "Paris" in client.chat.completions.create(messages=history, max_tokens=30, **options).choices[0].message.content
    )


def test_responses_repeats_chat_and_takes_its_own_output_back(client):
    system = {"role": "system", "content": "Be brief."}
    chat = client.chat.completions.create(messages=[system, *QUESTION], max_tokens=4, **GREEDY)
    with client.responses.stream(input=QUESTION, instructions="Be brief.", max_output_tokens=4, **GREEDY) as stream:
        deltas = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        response = stream.get_final_response()
    assert deltas == response.output_text == chat.choices[0].message.content
    assert (response.status, response.usage.total_tokens) == ("incomplete", chat.usage.total_tokens)

    options = {"tools": [{"type": "function", "name": "now", "parameters": None}], "max_output_tokens": 30, **GREEDY}
    (call,) = client.responses.create(input=QUESTION, tool_choice={"type": "function", "name": "now"}, **options).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Paris"}
    assert "Paris" in client.responses.create(input=[*QUESTION, call, result], **options).output_text
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(input="Hi", previous_response_id=response.id, **GREEDY)


def test_the_anthropic_client(server):
    ask, greedy = {"model": SMOLLM, "system": "Be brief.", "messages": QUESTION}, {"extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=server.address, api_key="x", max_retries=0) as client:
        whole = client.messages.create(max_tokens=40, stop_sequences=["Paris"], **ask, **greedy)
        assert (whole.stop_reason, whole.stop_sequence) == ("stop_sequence", "Paris")
        assert client.messages.count_tokens(**ask).input_tokens == whole.usage.input_tokens
        with client.messages.stream(max_tokens=3, **ask, **greedy) as stream:
            cut = stream.get_final_message()
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)
        assert whole.content[0].text.startswith(cut.content[0].text)
        assert client.messages.parse(max_tokens=99, output_format=City, **ask, **greedy).parsed_output.name

        ask |= {"max_tokens": 60, "tools": [{"name": "city", "input_schema": City.model_json_schema()}], **greedy}
        (use,) = client.messages.create(tool_choice={"type": "tool", "name": "city"}, **ask).content
        City.model_validate(use.input)
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Paris"}
        ask["messages"] = [*QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        assert "Paris" in client.messages.create(**ask).content[0].text
        with pytest.raises(anthropic.BadRequestError, match=r"max_tokens.*invalid_request_error"):
            client.messages.create(**ask | {"max_tokens": 0})


def test_bad_words_and_truncation(client):
    def text(prompt, **extra):
        return client.completions.create(prompt=prompt, max_tokens=6, extra_body=extra, **GREEDY).choices[0].text

    assert text("1, 2, 3, 4,").startswith(" 5, 6")
    assert text("1, 2, 3, 4,", bad_words=["5, 6"]).startswith(" 5, ")
    assert "5, 6" not in text("1, 2, 3, 4,", bad_words=["5, 6"])
    assert text("word " * 500000 + "1, 2,", truncate_prompt_tokens=5) == text("1, 2,")
    assert text([7, 8, 9], truncate_prompt_tokens=2, truncation_side="right") == text([7, 8])


def test_embeddings_match_the_reference_and_are_the_same_alone_and_batched(client):
    texts = ["An ekiden is a relay race.", "", "駅伝 is Japanese", PROSE[:3000]]
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(MINILM),
        transformers.AutoModel.from_pretrained(MINILM),
    )
    token_ids = [tokenizer.encode(text, truncation=True, max_length=256) for text in texts]

    def embed(input, **options):
        reply = client.embeddings.create(
            model=MINILM, input=input, extra_body={"truncate_prompt_tokens": -1}, **options
        )
        return [each.embedding for each in reply.data], reply.usage.total_tokens

    vectors, count = embed(texts)
    assert (vectors, count) == embed(token_ids, encoding_format="float")
    assert (vectors, count) == ([embed(text)[0][0] for text in texts], sum(map(len, token_ids)))
    for vector, own in zip(torch.tensor(vectors), token_ids, strict=True):
        expected = model(torch.tensor([own])).last_hidden_state[0].mean(0).detach()
        assert vector @ expected / expected.norm() >= 0.9999
    short = torch.tensor(vectors[0][:8])
    assert embed(texts[0], dimensions=8)[0][0] == pytest.approx((short / short.norm()).tolist())
    assert embed(["a"] * 1100)[0] == embed("a")[0] * 1100


def test_bad_embedding_requests_name_their_cause(server, single):
    for body, words in [
        ({"input": PROSE[:3000]}, "truncate_prompt_tokens"),
        ({"input": [[100257]]}, "check_embedding_ctx_length"),
        ({"input": []}, "input"),
        ({"input": "a", "dimensions": 385}, "dimensions"),
        ({"input": "a", "model": SMOLLM}, MINILM),
    ]:
        status, reply = server.call("/v1/embeddings", body)
        assert (status, words in reply["error"]["message"]) == (400, True)
    assert "--embedding-model" in single.call("/v1/embeddings", {"input": "a"})[1]["error"]["message"]


def test_whitespace_does_not_count_towards_an_embedding_models_context(client):
    spaced, plain = client.embeddings.create(model=MINILM, input=["hello" + " " * 6000 + "world", "hello world"]).data
    assert spaced.embedding == plain.embedding


def test_embedding_calls_that_together_exceed_the_queue_take_turns(client):
    with ThreadPoolExecutor(6) as pool:
        replies = pool.map(lambda _: client.embeddings.create(model=MINILM, input=[[5]] * 300, dimensions=2), range(6))
        assert [len(each.data) for each in replies] == [300] * 6


def test_an_aborted_embedding_call_is_a_conflict_that_is_not_to_be_retried(server):
    before, body = server.engines("prefill_tokens")[1], {"input": [[5] * 200] * 2000}
    with contextlib.closing(server.send("/v1/embeddings", body, {"x-request-id": "unwanted"})) as connection:
        wait_until(lambda: server.engines("prefill_tokens")[1] > before)
        server.ok("/abort_requests", {"request_ids": ["unwanted"]})
        response = connection.getresponse()
        assert (response.status, response.getheader("x-should-retry")) == (409, "false")
    server.wait_until_idle()


def test_health_ignores_the_embedding_engine(server):
    server.ok("/admin/engines/1/drain", {})
    try:
        assert (server.call("/health")[0], server.call("/v1/embeddings", {"input": "a"})[0]) == (200, 503)
    finally:
        server.ok("/admin/engines/1/resume", {})
