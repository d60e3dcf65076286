"""The helper process in which grammars are tried.

Some grammars overflow llguidance's stack, fill the memory, or keep it busy for minutes. Here that ends nothing else.
"""

import msgspec

from ekiden_frontend.helpers.process import limited, receive, serve
from ekiden_frontend.structured.checker import COMPILE_BYTES, COMPILE_CPU_S, TOO_COMPLEX, Setup, Verdict
from ekiden_frontend.structured.composer import compose
from ekiden_frontend.structured.constraint import Constraint
from ekiden_transport.protocol.validation import MAX_GRAMMAR_CHARS
from ekiden_transport.text.grammar import GrammarCompiler

_MAX_COMPOSED_CHARS = 2 * MAX_GRAMMAR_CHARS  # What an engine accepts.


def _check(compiler: GrammarCompiler, message: bytes) -> Verdict:
    try:
        with limited(COMPILE_CPU_S, COMPILE_BYTES):
            grammar = compose(msgspec.json.decode(message, type=Constraint), compiler.special_id)
            if len(grammar) > _MAX_COMPOSED_CHARS:
                return Verdict(problem=f"as a grammar it has more than {_MAX_COMPOSED_CHARS} characters")
            compiler.compile(grammar)
        return Verdict(grammar)
    except (MemoryError, RecursionError):
        return Verdict(problem=TOO_COMPLEX)
    except Exception as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
        return Verdict(problem=reason[:500].encode(errors="replace").decode())


def main() -> None:
    setup = msgspec.msgpack.decode(receive()[0], type=Setup)
    compiler = GrammarCompiler(setup.files, setup.vocab_size, setup.eos_token_ids)
    serve(lambda message: [msgspec.msgpack.encode(_check(compiler, message))])


if __name__ == "__main__":
    main()
