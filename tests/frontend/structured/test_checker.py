"""The grammar checker's cache of verdicts."""

import asyncio
import errno
import subprocess

import pytest
import tokenizers

from ekiden_frontend.structured.checker import GrammarChecker
from ekiden_frontend.structured.constraint import Constraint, StructuredOutputs
from tests.support.engines import make_info


def test_a_schema_is_tried_again_after_a_worker_failed_to_start(monkeypatch):
    tokens = ["</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>"])
    files = {"tokenizer.json": backend.to_str().encode()}
    checker = GrammarChecker(files, make_info(vocab_size=len(tokens), eos_token_ids=(0,)))
    constraint = Constraint("response_format", StructuredOutputs(regex="a+b"))

    def run_out_of_files(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    async def ask_twice():
        try:
            with monkeypatch.context() as patch:
                patch.setattr(subprocess, "Popen", run_out_of_files)
                with pytest.raises(OSError, match="Too many open files"):
                    await checker.grammar_for(constraint)
            return await checker.grammar_for(constraint)
        finally:
            await checker.close()

    assert "a+b" in asyncio.run(ask_twice())
