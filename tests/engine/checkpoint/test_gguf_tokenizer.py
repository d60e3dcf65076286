"""A tokenizer that is converted to GGUF, as llama.cpp's converter does it, comes back with the same ids and text."""

import functools
import io
import json
import re

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ekiden_engine.checkpoint.files import read_tokenizer_files
from ekiden_engine.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from ekiden_engine.checkpoint.gguf.tokenizer import check_tokenizer, end_token_ids, tokenizer_files
from ekiden_frontend.text.chat_template import ChatTemplate
from ekiden_frontend.text.detokenizer import Detokenizer
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_frontend.text.windows import tokenize_in_windows
from ekiden_transport.errors import StartupError
from ekiden_transport.text.grammar import GrammarCompiler
from tests.support.small_tokenizers import TEXT, trained_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
GEMMA_PIECES = ("▁▁", "▁▁▁", "▁▁▁▁", "\n", "\n\n", "<b>")
FRAGMENTS = [*TEXT.split()[:200], " ", "  ", " " * 9, "\n", "\r\n", "\t", "'S", "12345", "e\u0301", "駅伝", "🎽", "<b>"]


def texts(*markers):
    parts = st.sampled_from(FRAGMENTS) | st.sampled_from([" ", "▁▁", *markers]) | st.text(max_size=4)
    return st.lists(parts, max_size=12).map("".join)


def header(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items() if value is not None}


def from_backend(backend, **values):
    """The header for a tokenizer.json, padded as a model's embedding is."""
    size = backend.get_vocab_size()
    added = {id: CONTROL if each.special else USER_DEFINED for id, each in backend.get_added_tokens_decoder().items()}
    return header(
        tokens=[*map(backend.id_to_token, range(size)), f"[PAD{size}]"],
        token_type=[*(added.get(id, NORMAL) for id in range(size)), UNUSED],
        merges=[" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
        **values,
    )


def of_tokens(types, **values):
    """The header of a byte-level tokenizer with every byte, and then the tokens that `types` has."""
    types = dict.fromkeys(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), NORMAL) | types
    usual = {"model": "gpt2", "pre": "gpt-2", "tokens": list(types), "token_type": list(types.values()), "merges": []}
    return header(**usual | values)


def load(metadata):
    return Tokenizer(tokenizer_files(metadata))


def encode(tokenizer, text, add_special_tokens=False):
    return tokenizer.backend.encode(text, add_special_tokens=add_special_tokens).ids


@functools.cache
def trained_sentencepiece(like):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=like == "llama2",
        user_defined_symbols=list(GEMMA_PIECES) if like == "gemma3" else [],
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def from_sentencepiece(like, **values):
    original = trained_sentencepiece(like)
    tokens, types = [], []
    for id in range(len(original)):
        piece = original.id_to_piece(id)
        kinds = {UNKNOWN: original.is_unknown(id), CONTROL: original.is_control(id), BYTE: original.is_byte(id)}
        kinds[USER_DEFINED] = like == "gemma3" and piece in GEMMA_PIECES
        types.append(next((kind for kind, holds in kinds.items() if holds), NORMAL))
        tokens.append(piece.replace("▁", " ") if types[-1] == USER_DEFINED else piece)
    usual = {
        "model": "llama",
        "tokens": [*tokens, "<|end|>", "[PAD901]"],
        "token_type": [*types, CONTROL, UNUSED],
        "scores": [*map(original.get_score, range(len(original))), -1000.0, -10000.0],
        "add_space_prefix": None if like == "llama2" else False,
    }
    return header(**usual | values)


@functools.cache
def trained_gemma4():
    backend = tokenizers.Tokenizer.from_str(trained_tokenizer("llama2").to_str())
    description = json.loads(backend.to_str()) | {"pre_tokenizer": None}
    description["added_tokens"] = description["added_tokens"][:3]
    description["decoder"]["decoders"].pop()
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    return backend


@functools.cache
def converted(kind):
    if kind == "llama3":
        values = {"model": "gpt2", "pre": "llama-bpe", "bos_token_id": 0, "eos_token_id": 1}
        return load(from_backend(trained_tokenizer("llama3"), **values))
    if kind == "gemma4":
        return load(from_backend(trained_gemma4(), model="gemma4", bos_token_id=0, eos_token_id=1, add_eos_token=True))
    return load(from_sentencepiece(kind))


KINDS = pytest.mark.parametrize("kind", ["llama3", "llama2", "gemma3", "gemma4"])


@pytest.fixture(scope="module")
def real_pair(smollm_folder):
    original = Tokenizer(read_tokenizer_files(smollm_folder))
    metadata = from_backend(original.backend, model="gpt2", pre="smollm", bos_token_id=1, eos_token_id=2)
    template = json.loads(original.files["tokenizer_config.json"])["chat_template"]
    return original, load(metadata | {"tokenizer.chat_template": template})


@given(texts("<|im_start|>", "<|im_end|>", "[PAD49152]"))
def test_a_real_byte_level_tokenizer_keeps_its_ids_and_text(real_pair, text):
    original, ours = real_pair
    token_ids = encode(original, text, True)
    assert encode(ours, text, True) == token_ids
    assert ours.decode(token_ids) == original.decode(token_ids)


def test_a_real_tokenizer_keeps_its_vocabulary_and_template(real_pair):
    original, ours = real_pair
    assert ours.backend.get_vocab() == original.backend.get_vocab()
    assert (ours.special_ids, ours.eos_id) == (original.special_ids, original.eos_id)
    messages = [{"role": "user", "content": "Hello"}]
    assert ChatTemplate(ours.files).render(messages) == ChatTemplate(original.files).render(messages)


@pytest.mark.parametrize("like", ["llama2", "gemma3"])
@settings(max_examples=300)
@given(text=texts())
@example(text=TEXT)
def test_sentencepiece_keeps_its_ids_and_text(like, text):
    original, ours = trained_sentencepiece(like), converted(like)
    # transformers, which is followed here, adds no space to a text that starts with one. SentencePiece itself does.
    has_prefix = like == "llama2" and text[:1] in (" ", "▁")
    if has_prefix and len(text) == 1:
        return
    if any(each in text for each in ("<s>", "</s>", "<unk>", "<|end|>")):  # To SentencePiece these are plain text.
        return
    token_ids = original.encode(text[1:] if has_prefix else text)
    assert encode(ours, text, True) == [original.bos_id(), *token_ids]
    assert ours.decode(token_ids) == original.decode(token_ids)


@given(texts("<s>", "</s>"))
def test_gemma4_keeps_its_ids_and_text(text):
    token_ids = trained_gemma4().encode(text).ids
    assert encode(converted("gemma4"), text, True) == token_ids
    assert converted("gemma4").decode(token_ids) == trained_gemma4().decode(token_ids, skip_special_tokens=False)


def test_equal_scores_merge_from_the_left():
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁▁▁▁", "▁▁▁", "▁a", "▁", "a"]
    types = [UNKNOWN, CONTROL, CONTROL] + [NORMAL] * 6
    for scores in ([0, 0, 0, -1e9, -1e9, -1e9, -1, -2, -3], [-1000.0] * 9, None):
        ours = load(header(model="llama", tokens=tokens, token_type=types, scores=scores))
        assert ours.backend.encode("a       a??").tokens == ["<s>", "▁a", "▁▁▁▁", "▁▁", "▁a", "<unk>"]


def test_without_scores_the_order_of_the_tokens_serves():
    text = " ".join(TEXT.split())
    assert encode(load(from_sentencepiece("llama2", scores=None)), text) == trained_sentencepiece("llama2").encode(text)


def test_no_space_follows_a_special_token_and_phi_drops_any():
    text = "<s> a<|end|>\nthe"
    assert converted("llama2").decode(encode(converted("llama2"), text)) == text
    phi = load(from_sentencepiece("llama2") | {"general.architecture": "phi3"})
    assert phi.decode(encode(phi, text)) == "<s> a<|end|>the"
    phi4 = load(of_tokens({"<|im_sep|>": CONTROL}, pre="dbrx") | {"general.architecture": "phi3"})
    assert encode(phi4, " <|im_sep|>\n") == [256]


@KINDS
@settings(max_examples=40)
@given(token_ids=st.lists(st.integers(0, 902), max_size=12))
def test_streamed_pieces_join_to_the_whole_text(kind, token_ids):
    detokenizer = Detokenizer(converted(kind), frozenset(), follows_text=False)
    assert "".join(map(detokenizer.push, token_ids)) + detokenizer.flush() == converted(kind).decode(token_ids)


@KINDS
def test_windows_give_the_ids_of_the_whole_text(kind):
    stretches = list(tokenize_in_windows(converted(kind).backend, TEXT, True))
    assert len(stretches) > 1
    assert [id for stretch in stretches for id in stretch.token_ids] == encode(converted(kind), TEXT, True)


@KINDS
def test_a_grammar_accepts_the_tokens_of_its_text(kind):
    ours, text = converted(kind), ' the   "駅" 🎽\n\n<b>'
    matcher = GrammarCompiler(ours.files, 904, (ours.eos_id,)).compile(f"start: {json.dumps(text, ensure_ascii=False)}")
    assert b"".join(map(ours.token_bytes, encode(ours, text))) == text.encode()
    assert matcher.consume_tokens(encode(ours, text))
    assert matcher.is_accepting()


WORDS = {
    "gpt-2": "I|'|M| camelCase|'s| 12345|!/|\n|e|\u0301|駅伝",
    "smollm": "I|'|M| camelCase|'s| |1|2|3|4|5|!/|\n|e|\u0301|駅伝",
    "llama-bpe": "I|'M| camelCase|'s| |123|45|!/\n|e|\u0301駅伝",
    "qwen2": "I|'M| camelCase|'s| |1|2|3|4|5|!/\n|é駅伝",
    "tekken": "I|'M| camel|Case|'s| |1|2|3|4|5|!/\n|e\u0301駅伝",
    "gpt-4o": "I'M| camel|Case's| |123|45|!/\n|e\u0301駅伝",
    "deepseek-v3": "I|'M| camelCase|'s| |123|45|!/\n|e\u0301|駅伝",
    "deepseek-coder": "I|'|M| camelCase|'|s| |1|2|3|4|5|!/|\n|e|\u0301|駅伝",
    "deepseek-llm": "I|'|M| camelCase|'|s| |1|2|3|4|5|!/|\n|e|\u0301|駅伝",
    "kimi-k2": "I'M| camel|Case's| |123|45|!/\n|e\u0301|駅伝",
    "minimax-m2": "I'M| camel|Case's| |123|45|!/\n|é駅伝",
    "tekken-num3": "I|'M| camel|Case| |12|345|!/\n",
    "qwen35": "x\u0301y| |1|2",
    "falcon3": "I|'|M| camelCase|'|s| |1|2|3|4|5|!/|\n|e",
    "falcon": "I|'|M| camelCase|'|s| |123|45|!/|\n|e",
}


@pytest.mark.parametrize("pre", WORDS)
def test_each_family_splits_words_its_own_way(pre):
    backend = load(of_tokens({}, pre=pre)).backend
    text = WORDS[pre].replace("|", "").replace("é", "e\u0301")
    words = backend.pre_tokenizer.pre_tokenize_str(
        backend.normalizer.normalize_str(text) if backend.normalizer else text
    )
    assert "|".join(backend.decoder.decode([word]) for word, _ in words) == WORDS[pre]


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_no_family_loses_text(pre):
    ours, text = load(of_tokens({}, pre=pre)), " It's  1234567, ½ of\r\n\n\tмир/駅伝… 🎽\x00 "
    assert ours.decode(encode(ours, text)) == text


def test_the_header_may_ask_for_composed_characters():
    for metadata in (of_tokens({}), from_sentencepiece("gemma3")):
        ours = load(metadata | {"tokenizer.ggml.normalizer.nfc": True})
        assert ours.decode(encode(ours, "e\u0301")) == "é"


def test_llama3_takes_a_word_that_no_merge_makes():
    assert encode(load(of_tokens({"word": NORMAL}, pre="llama-bpe")), "word") == [256]
    assert len(encode(load(of_tokens({"word": NORMAL}, pre="qwen2")), "word")) == 4


def test_added_tokens_keep_their_ids_across_padding():
    types = {"[PAD256]": UNUSED, "<think>": USER_DEFINED, "[PAD258]": USER_DEFINED, "": NORMAL, "<|a b|>": CONTROL}
    ours = load(of_tokens(types | {"  ": USER_DEFINED, "<|im_end|>": NORMAL}, bos_token_id=11))
    assert encode(ours, "<think><|a b|>  <|im_end|>") == [257, 260, 261, 262]
    assert ours.decode(list(range(256, 263))) == "<think><|a b|>  <|im_end|>"
    assert ours.special_ids == {260, 262}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, []),
        ({"pre": "llama-bpe"}, [256]),
        ({"pre": "llama-bpe", "add_bos_token": False}, []),
        ({"add_eos_token": True}, [257]),
        ({"add_bos_token": True, "add_eos_token": True}, [256, 257]),
        ({"add_bos_token": True, "bos_token_id": 2**32 - 1}, []),
    ],
)
def test_the_header_says_what_is_put_around_a_text(values, expected):
    metadata = of_tokens({"<a:1 b>": CONTROL, "</s>": CONTROL}, **{"bos_token_id": 256, "eos_token_id": 257} | values)
    assert encode(load(metadata), "", True) == expected


def test_a_named_template_serves_requests_with_tools():
    metadata = of_tokens({"<s>": CONTROL, "</s>": CONTROL}, bos_token_id=256, eos_token_id=257)
    metadata["tokenizer.chat_template"] = "{{ bos_token }}plain"
    metadata["tokenizer.chat_template.tool_use"] = "tools{{ eos_token }}"
    metadata["tokenizer.chat_templates"] = ["tool_use"]
    template = ChatTemplate(tokenizer_files(metadata))
    assert template.render([]) == "<s>plain"
    assert template.render([], variables={"tools": [{}]}) == "tools</s>"


@pytest.mark.parametrize(
    ("types", "values", "expected"),
    [
        (
            {"<a>": CONTROL, "<b>": CONTROL},
            {"eos_token_id": 257, "eot_token_id": 256, "eom_token_id": 5},
            (5, 256, 257),
        ),
        ({"<|end_of_text|>": CONTROL, "<|python_tag|>": CONTROL, "<|eot_id|>": CONTROL}, {}, (256, 258)),
        ({"<eos>": CONTROL, "</s>": USER_DEFINED, "<end_of_turn>": USER_DEFINED}, {}, (256, 258)),
        ({"</s>": CONTROL, "<|end|>": CONTROL}, {}, (256, 257)),
        ({"<|return|>": CONTROL, "<|end|>": CONTROL, "<|call|>": CONTROL}, {}, (256, 258)),
        ({"[EOS]": CONTROL, "[EOT]": USER_DEFINED, "[e~[": CONTROL}, {}, (256, 258)),
    ],
)
def test_end_tokens_are_named_or_known_by_their_text(types, values, expected):
    assert end_token_ids(of_tokens(types, **values)) == expected


@pytest.mark.parametrize("function", [check_tokenizer, tokenizer_files, end_token_ids])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": None}, "has no tokenizer"),
        ({"model": "rwkv"}, "model = 'rwkv'"),
        ({"pre": "new\nfamily"}, r"pre = 'new\nfamily'"),
        ({"pre": None}, "does not say in tokenizer.ggml.pre"),
        ({"tokens": None}, "tokens is missing"),
        ({"tokens": ["a", 1]}, "tokens has the wrong type"),
        ({"tokens": ["a"] * 256}, "'a' 256 times"),
        ({"token_type": [1]}, "1 entries for 256 tokens"),
        ({"token_type": [9] * 256}, "unknown type 9"),
        ({"scores": [0.0]}, "scores has 1 entries"),
        ({"merges": None}, "merges is missing"),
        ({"eos_token_id": 256}, "eos_token_id is 256"),
        ({"bos_token_id": "1"}, "bos_token_id has the wrong type"),
    ],
)
def test_a_bad_header_gets_one_line(function, values, message):
    with pytest.raises(StartupError, match=re.escape(message)) as caught:
        function(of_tokens({}, **values))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("merge", ["ab", "a c", "ab ", "a b c", "xy z"])
def test_a_merge_must_fit_the_tokens(merge):
    with pytest.raises(StartupError, match=f"the merge '{merge}'"):
        tokenizer_files(of_tokens({"ab": NORMAL, "xyz": NORMAL}, merges=["a b", merge]))


@pytest.mark.parametrize("values", [{}, {"add_bos_token": True, "bos_token_id": 256}])
def test_a_token_must_be_utf8(values):
    with pytest.raises(StartupError, match="not UTF-8"):
        tokenizer_files(of_tokens({"\udc80": NORMAL}, **values))
