import asyncio
import itertools
import json

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from ekiden_engine.checkpoint.files import read_tokenizer_files
from ekiden_frontend.generation.outputs import ChoiceText, TextOptions, join_outputs
from ekiden_frontend.text.detokenizer import Detokenizer
from ekiden_frontend.text.stops import StopMatcher
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.messages import TokenLogprobs, TokenOutput
from tests.support.engines import request


def sentencepiece_style():
    pieces = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "é"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["</s>"])
    return backend


@pytest.fixture(scope="module", params=["byte-level", "byte-fallback"])
def pair(request, smollm_folder):
    """The library's tokenizer and ours."""
    is_byte_level = request.param == "byte-level"
    backend = (
        tokenizers.Tokenizer.from_file(str(smollm_folder / "tokenizer.json"))
        if is_byte_level
        else sentencepiece_style()
    )
    return backend, Tokenizer({"tokenizer.json": backend.to_str().encode()})


texts = st.text("ab é\n駅伝🎽\ufffd", max_size=12)


@settings(max_examples=400)
@given(st.lists(texts | st.integers(0, 270), max_size=6), st.integers(0, 60), st.booleans())
def test_pieces_join_to_the_tokenizers_own_decoding(pair, parts, length, skip_special_tokens):
    backend, tokenizer = pair
    token_ids = [each for part in parts for each in ([part] if isinstance(part, int) else backend.encode(part).ids)]
    detokenizer = Detokenizer(
        tokenizer, tokenizer.special_ids if skip_special_tokens else frozenset(), follows_text=False
    )
    text = "".join(map(detokenizer.push, token_ids[:length])) + detokenizer.flush()
    assert text == backend.decode(token_ids[:length], skip_special_tokens)


@given(texts)
def test_token_bytes_spell_the_text(pair, text):
    backend, tokenizer = pair
    assert b"".join(map(tokenizer.token_bytes, backend.encode("a" + text).ids)).lstrip() == ("a" + text).encode()


def test_a_continuation_keeps_its_leading_space(pair):
    backend, tokenizer = pair
    assert Detokenizer(tokenizer, frozenset(), follows_text=True).push(backend.encode("b a").ids[-1]) == " a"


@settings(max_examples=500)
@given(
    st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3), st.booleans()
)
def test_a_stop_string_cuts_at_the_same_place_however_the_text_is_split(pieces, stops, keep_match):
    whole = expected = "".join(pieces)
    for end in range(len(whole), 0, -1):
        if matches := [stop for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if keep_match else end - max(map(len, matches))]
    matcher = StopMatcher(tuple(stops), keep_match)
    shown = [matcher.push(piece) for piece in itertools.takewhile(lambda _: matcher.match is None, pieces)]
    assert "".join(shown) + matcher.flush() == expected


@given(texts, st.sampled_from(["b", "é ", "駅伝", "🎽"]), st.integers(2, 9))
def test_several_tokens_in_one_step_end_as_single_ones_would(pair, text, stop, step):
    backend, tokenizer = pair
    token_ids = backend.encode("a" + text).ids

    def whole_output(size):
        choice, outputs = ChoiceText(tokenizer, request("r", [1], logprobs=0), TextOptions((stop,))), []
        for start in range(0, len(token_ids), size):
            own, reason = token_ids[start : start + size], "length" if start + size >= len(token_ids) else None
            outputs.append(choice.add(TokenOutput("r", 0, own, [TokenLogprobs(i, -1, 1, []) for i in own], reason)))
            if outputs[-1].finish_reason:
                return join_outputs(outputs)[0]
        raise AssertionError

    output = whole_output(step)
    assert output == whole_output(1)
    assert output.text.lstrip(" ") == ("a" + text).partition(stop)[0]
    assert [each.token_id for each in output.logprobs] == output.token_ids


def test_hopeless_text_is_refused_without_tokenizing(pair):
    with pytest.raises(InvalidRequestError, match="1000000 characters"):
        asyncio.run(pair[1].encode("a" * 10**6, True, 100))
    with pytest.raises(InvalidRequestError, match="surrogate"):
        asyncio.run(pair[1].encode(json.loads('"\\ud800"'), True, 100))


@pytest.mark.parametrize("settings", [{}, {"legacy": False}, {"legacy": True}, {"add_prefix_space": False}])
def test_an_older_llama_tokenizer_with_listed_tokens_equals_transformers(tmp_path, settings):
    backend = sentencepiece_style()
    backend.save(str(tmp_path / "tokenizer.json"))
    ids = {"<unk>": 0, "</s>": backend.token_to_id("</s>"), "<|eot|>": backend.get_vocab_size()}
    listed = {id: {"content": text, "special": True, "normalized": False} for text, id in ids.items()}
    base = {"tokenizer_class": "LlamaTokenizer", "bos_token": "</s>", "added_tokens_decoder": listed}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(base | settings))
    text = "a b</s>\na<|eot|> b"
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text, add_special_tokens=False)
    assert asyncio.run(Tokenizer(read_tokenizer_files(tmp_path)).encode(text, False, 100)) == expected
