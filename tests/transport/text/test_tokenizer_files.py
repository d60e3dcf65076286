"""Tokenizers whose other files add to tokenizer.json, or contradict it."""

import json

import pytest
import transformers

from ekiden_engine.checkpoint.files import read_tokenizer_files
from ekiden_transport.text.tokenizer_files import load_backend
from tests.support.small_tokenizers import trained_tokenizer

TEXT = "The Café <new> objects, 駅伝 </s> and a class"
BERT = {"tokenizer_class": "BertTokenizer", "cls_token": "<s>", "sep_token": "</s>", "unk_token": "<unk>"}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}


@pytest.mark.parametrize(
    ("kind", "settings", "others"),
    [
        ("bert", BERT | {"do_lower_case": False}, {}),
        ("bert", BERT | {"strip_accents": False, "tokenize_chinese_chars": False}, {}),
        ("bert", PLAIN | {"do_lower_case": False}, {}),
        ("roberta", {"tokenizer_class": "RobertaTokenizer", "add_prefix_space": False}, {}),
        ("llama3", PLAIN | {"split_special_tokens": True}, {}),
        ("llama3", PLAIN | {"additional_special_tokens": ["j"]}, {}),
        ("llama3", PLAIN, {"special_tokens_map.json": {"pad_token": "j"}}),
        ("llama3", PLAIN, {"added_tokens.json": {"<new>": 901}}),
        ("llama3", PLAIN | {"added_tokens_decoder": {}}, {"added_tokens.json": {"<new>": 901}}),
    ],
)
def test_tokens_are_those_of_transformers(tmp_path, kind, settings, others):
    trained_tokenizer(kind).save(str(tmp_path / "tokenizer.json"))
    for name, values in ({"tokenizer_config.json": settings} | others).items():
        (tmp_path / name).write_text(json.dumps(values))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids
    assert load_backend(read_tokenizer_files(tmp_path)).encode(TEXT).ids == expected
