"""POST /v1/chat/completions: replying to a conversation."""

from starlette.requests import Request
from starlette.responses import Response

from ekiden_frontend.api.common.choices import ChoicesFormat
from ekiden_frontend.api.common.kv_transfer import read_object_with_tickets
from ekiden_frontend.api.common.logprobs import chat_logprobs, vllm_prompt_logprobs
from ekiden_frontend.api.openai.chat_input import UNSUPPORTED_IN_CHAT, ChatBody, PreparedChat, prepare_chat
from ekiden_frontend.generation.collected import CollectedChoice
from ekiden_frontend.generation.outputs import Output
from ekiden_frontend.generation.pacing import paced
from ekiden_frontend.generation.turn import ReplyPart, Turn
from ekiden_frontend.http.parsing import convert_body
from ekiden_frontend.http.replies import Json
from ekiden_frontend.service import Service
from ekiden_frontend.text.reply_parser import ReplyLayout


async def create_chat_completion(service: Service, request: Request) -> Response:
    """Reply to a conversation."""
    async with read_object_with_tickets(service, request) as values:
        body = await paced(convert_body, values, ChatBody, UNSUPPORTED_IN_CHAT)
        chat = await prepare_chat(service, request, body, "chatcmpl-")
        return await _ChatFormat(chat, body).respond(request)


class _ChatFormat(ChoicesFormat):
    """Writes a chat completion's reply."""

    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, chat: PreparedChat, body: ChatBody) -> None:
        super().__init__(chat.received, chat.prepared)
        self._body = body
        self._is_plain = chat.layout == ReplyLayout()  # With no thought or call to look for, nothing is parsed.
        self._turns = [Turn(chat.layout) for _ in range(chat.prepared.sampling.n)]

    def reply_fields(self, choices: list[CollectedChoice]) -> Json:
        outputs = (choice.whole() for choice in choices)
        fields: Json = {"choices": (self._choice(each, "message", self._message(each)) for each in outputs)}
        count, logprobs = self.prepared.sampling.prompt_logprobs, choices[0].prompt_logprobs
        if count is not None and logprobs is not None:
            fields["prompt_logprobs"] = vllm_prompt_logprobs(self.tokenizer, logprobs, count)
        return fields | self._prompt_fields()

    def chunk_fields(self, output: Output, is_first: bool) -> list[Json]:
        delta = {"content": output.text} if self._is_plain else self._delta(output)
        chunk = {"choices": [self._choice(output, "delta", delta)]}
        if not is_first:
            return [chunk]
        # The role waits for the first token, because benchmarks take any first chunk as that token's time.
        delta = {"role": "assistant", "content": ""}
        role = {"index": output.index, "delta": delta, "logprobs": None, "finish_reason": None}
        return [{"choices": [role]} | self._prompt_fields(), chunk]

    def _message(self, output: Output) -> Json:
        turn = self._turns[output.index]
        turn.add(output)
        content = turn.text_of("content")
        message: Json = {"role": "assistant", "content": content or (None if turn.calls else ""), "refusal": None}
        if turn.calls:
            message["tool_calls"] = [_call(part, part.text) for part in turn.calls]
        return message | self._reasoning(turn.text_of("reasoning"))

    def _delta(self, output: Output) -> Json:
        turn = self._turns[output.index]
        texts = {"content": "", "reasoning": ""}
        calls: dict[int, Json] = {}
        for action, part, text in turn.add(output):
            if part.kind != "call":
                texts[part.kind] += text
            elif action == "open":
                calls[part.index] = {"index": turn.calls.index(part)} | _call(part, "")
            elif action == "extend":
                empty = {"index": turn.calls.index(part), "function": {"arguments": ""}}
                calls.setdefault(part.index, empty)["function"]["arguments"] += text
        delta: Json = {"content": texts["content"], "tool_calls": list(calls.values())}
        return {key: value for key, value in delta.items() if value} | self._reasoning(texts["reasoning"])

    def _reasoning(self, text: str) -> Json:
        """A thought under both of its names, since vLLM has renamed the field and clients know one or the other."""
        return {"reasoning": text, "reasoning_content": text} if text and self._body.include_reasoning else {}

    def _prompt_fields(self) -> Json:
        if not self._body.return_token_ids:
            return {}
        return {"prompt_token_ids": self.prepared.submits[0].prompt_token_ids}

    def _choice(self, output: Output, key: str, message: Json) -> Json:
        choice = {
            "index": output.index,
            key: message,
            "logprobs": None if output.logprobs is None else chat_logprobs(self.tokenizer, output.logprobs),
            "finish_reason": self._turns[output.index].finish_reason or output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        return choice | {"token_ids": output.token_ids} if self._body.return_token_ids else choice


def _call(part: ReplyPart, arguments: str) -> Json:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": arguments}}
