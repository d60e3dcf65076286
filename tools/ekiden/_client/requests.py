"""From the client library's prompts and keywords to an engine's requests."""

import asyncio
import io
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from msgspec import Struct
from msgspec.structs import asdict, replace

from ekiden_frontend.generation.fields import convert_fields
from ekiden_frontend.generation.outputs import TextOptions
from ekiden_frontend.images.reader import ImageReader
from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from ekiden_frontend.text.stops import check_stop_strings
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import EngineInfo, Image, SamplingParams, Submit
from ekiden_transport.protocol.validation import accept_request, fit_default_max_tokens
from ekiden_transport.support.nulls import without_nulls

# Text, token ids, or segments: those two, and pictures as a file's bytes, a `Path` or a Pillow image.
Prompt = str | Sequence[Any]


class Options(TypedDict, total=False):
    """The keywords of `generate`. One that is left out, or None, takes the model's default."""

    n: int
    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: dict[int, float]
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    structured_outputs: dict[str, Any]
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    logprobs: int | None
    prompt_logprobs: int | None
    priority: int
    cache_salt: str | None
    request_id: str


class _TokenPrompt(Struct):
    prompt: list[int]


class _TextOnlyOptions(Struct):
    bad_words: list[str] = []
    structured_outputs: StructuredOutputs | None = None


def token_ids_of(prompt: Any) -> list[int]:
    return convert_fields({"prompt": prompt}, _TokenPrompt).prompt


class RequestMaker:
    def __init__(self, info: EngineInfo, files: dict[str, bytes]) -> None:
        self.tokenizer = Tokenizer(files) if "tokenizer.json" in files else None
        self.grammars = GrammarChecker(files, info)
        self._images = ImageReader(info)
        self._info = info

    async def make(self, prompt: Prompt, options: dict[str, Any]) -> tuple[Submit, TextOptions]:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidRequestError(f"{min(unknown)} is not an option of generate", min(unknown))
        given = without_nulls(options)
        text_options = convert_fields(given | {"stop": check_stop_strings(given.get("stop"))}, TextOptions)
        extras = convert_fields(given, _TextOnlyOptions)
        if text_options.stop:
            self._tokenizer_for("stop")
        if extras.bad_words:
            given["bad_words_token_ids"] = self._tokenizer_for("bad_words").spell_words(extras.bad_words)
        if answer := extras.structured_outputs and extras.structured_outputs.checked("structured_outputs"):
            self._tokenizer_for("structured_outputs")
            given["grammar"] = await self.grammars.grammar_for(Constraint("structured_outputs", answer))

        token_ids, images = await self._read_prompt(prompt)
        sampling = convert_fields(asdict(self._info.generation_defaults) | given, SamplingParams)
        if "max_tokens" not in given:
            sampling = fit_default_max_tokens(sampling, len(token_ids), self._info)
        request = convert_fields({"request_id": secrets.token_hex(8), **given, "prompt_token_ids": token_ids}, Submit)
        return accept_request(replace(request, sampling=sampling, images=images), self._info), text_options

    async def _read_prompt(self, prompt: Prompt) -> tuple[list[int], list[Image]]:
        is_segmented = isinstance(prompt, list | tuple) and any(map(_is_segment, prompt[:1]))
        segments = prompt if is_segmented else [prompt]
        files = [await asyncio.to_thread(_file_of, each) for each in segments if _is_picture(each)]
        pictures = await self._images.read_all([(data, True) for data in files], "prompt")
        texts, runs = (picture.text for picture in pictures), list[Any]()
        for each in (next(texts) if _is_picture(each) else each for each in segments):
            if runs and isinstance(each, str) and isinstance(runs[-1], str):  # Texts that touch are tokenized as one.
                runs[-1] += each
            else:
                runs.append(each)
        token_ids: list[int] = []
        for index, run in enumerate(runs):
            if isinstance(run, str):
                run = await self._tokenizer_for("prompt").encode(run, index == 0, self._info.max_model_len)
            token_ids += token_ids_of(run)
        return token_ids, [picture.image for picture in pictures]

    def _tokenizer_for(self, name: str) -> Tokenizer:
        if self.tokenizer is None:
            raise InvalidRequestError(f"{name} needs a tokenizer, and the engine has no tokenizer.json", name)
        return self.tokenizer


def _is_picture(segment: Any) -> bool:
    return isinstance(segment, bytes | os.PathLike) or hasattr(segment, "getbands")


def _is_segment(value: Any) -> bool:
    return isinstance(value, str | list | tuple | range) or _is_picture(value) or getattr(value, "ndim", 0) > 0


def _file_of(picture: Any) -> bytes:
    try:
        if isinstance(picture, bytes | os.PathLike):
            return picture if isinstance(picture, bytes) else Path(picture).read_bytes()
        lossless = picture if picture.mode in ("RGB", "RGBA", "L", "LA", "P", "I;16") else picture.convert("RGB")
        lossless.save(file := io.BytesIO(), "PNG", compress_level=1, exif=picture.getexif())
        return file.getvalue()
    except OSError as error:
        raise InvalidRequestError(f"prompt has an image that cannot be read: {error}", "prompt") from None
