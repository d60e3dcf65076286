"""Small tokenizers of each kind that models use, trained on the spot."""

import functools
import pydoc_data.topics

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = pydoc_data.topics.topics["specialnames"][:30_000] + " 駅伝 é 🎽 \ufffd 123 4567 89 aaaaaaaa ======== " * 20
KINDS = ("llama3", "roberta", "llama2", "bert", "xlm")

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def trained_tokenizer(kind):
    options = {"vocab_size": 900, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    backend, trainer = {"llama2": _byte_fallback, "bert": _word_piece, "xlm": _unigram}.get(kind, _byte_level)(options)
    if kind == "llama3":
        words = pre_tokenizers.Split(Regex(_LLAMA3_WORDS), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.train_from_iterator([TEXT[start : start + 200] for start in range(0, len(TEXT), 200)], trainer)
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    if kind == "roberta":
        backend.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    else:
        backend.post_processor = processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    return backend


def _byte_level(options):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    backend.decoder = decoders.ByteLevel()
    return backend, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)


def _byte_fallback(options):
    """It does not split a text into words, so all of it is one."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
    return backend, trainers.BpeTrainer(max_token_length=16, **options)


def _word_piece(options):
    backend = Tokenizer(models.WordPiece(unk_token="<unk>"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend, trainers.WordPieceTrainer(**options)


def _unigram(options):
    backend = Tokenizer(models.Unigram())
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " ")])
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return backend, trainers.UnigramTrainer(unk_token="<unk>", **options)
