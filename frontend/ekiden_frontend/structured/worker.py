"""The helper process in which grammars are tried.

Some grammars overflow llguidance's stack, fill the memory, or keep it busy for minutes. Here that ends nothing else.
"""

import ctypes
import os

import msgspec
from msgspec.structs import replace

from ekiden_frontend.helpers.process import limited, receive, serve
from ekiden_frontend.structured.checker import COMPILE_BYTES, COMPILE_CPU_S, TOO_COMPLEX, Setup, Verdict
from ekiden_frontend.structured.composer import compose
from ekiden_frontend.structured.constraint import Constraint
from ekiden_frontend.structured.degrade import blame_keyword, degrade
from ekiden_transport.errors import InvalidRequestError
from ekiden_transport.protocol.validation import MAX_COMPOSED_GRAMMAR_CHARS
from ekiden_transport.text.grammar import GrammarCompiler

# A copy grows as it is followed, and each of an engine's two threads that make copies has a heap of its own.
_COPY_GROWTH = 2


class _Mallinfo(ctypes.Structure):
    """glibc's account of the heap. Unlike the resident size, it does not depend on what was freed before."""

    _fields_ = tuple(
        (name, ctypes.c_uint)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _count_heap_bytes() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _Mallinfo
    heap = mallinfo()
    return int(heap.uordblks + heap.hblkhd)


def _weigh(compiler: GrammarCompiler, grammar: str) -> Verdict:
    """Compile a grammar and copy it, as an engine will. Its text says little about the memory that either takes."""
    before = _count_heap_bytes()
    matchers = [compiler.compile(grammar)]
    compiled = _count_heap_bytes()
    matchers.append(matchers[0].deep_copy())
    copy_bytes = max(0, _count_heap_bytes() - compiled)
    return Verdict(grammar, num_bytes=max(0, compiled - before), num_bytes_per_choice=_COPY_GROWTH * copy_bytes)


def _try(compiler: GrammarCompiler, constraint: Constraint) -> Verdict:
    # Where arguments are not JSON, llguidance sees only pieces of a tool's schema, and could miss a keyword.
    if problem := blame_keyword(replace(constraint, answer=None)):
        raise InvalidRequestError(problem)
    grammar = compose(constraint, compiler.special_id)
    if len(grammar) > MAX_COMPOSED_GRAMMAR_CHARS:
        return Verdict(problem=f"as a grammar it has more than {MAX_COMPOSED_GRAMMAR_CHARS} characters")
    try:
        return _weigh(compiler, grammar)
    except InvalidRequestError as error:
        raise InvalidRequestError(blame_keyword(constraint) or str(error)) from None


def _check(compiler: GrammarCompiler, message: bytes) -> Verdict:
    try:
        with limited(COMPILE_CPU_S, COMPILE_BYTES):
            return _try(compiler, degrade(msgspec.json.decode(message, type=Constraint)))
    except (MemoryError, RecursionError):
        return Verdict(problem=TOO_COMPLEX)
    except Exception as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
        return Verdict(problem=reason[:500].encode(errors="replace").decode())


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The stacks of its threads would count as a grammar's memory.
    setup = msgspec.msgpack.decode(receive()[0], type=Setup)
    compiler = GrammarCompiler(setup.files, setup.vocab_size, setup.eos_token_ids)
    serve(lambda message: [msgspec.msgpack.encode(_check(compiler, message))])


if __name__ == "__main__":
    main()
