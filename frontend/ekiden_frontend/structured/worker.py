"""The process in which grammars are tried. It answers one length-prefixed message with another, until its input ends.

Some grammars overflow llguidance's stack, or keep it busy for minutes. Here that ends nothing else.
"""

import os
import resource
import signal
import sys

import msgspec
import psutil

from ekiden_frontend.structured.checker import COMPILE_CPU_S, Setup, Verdict, frame
from ekiden_frontend.structured.composer import compose
from ekiden_frontend.structured.constraint import Constraint
from ekiden_transport.text.grammar import GrammarCompiler

_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 8 << 20


def _read() -> bytes:
    """The next message. If the input has ended, the process exits."""
    length = int.from_bytes(sys.stdin.buffer.read(4))
    message = sys.stdin.buffer.read(length)
    if not message:
        os._exit(0)
    return message


def _limit(kind: int, value: int) -> None:
    """Lower a soft resource limit to `value`, unless it is already lower."""
    soft, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if soft == resource.RLIM_INFINITY else min(soft, value), hard))


def main() -> None:
    setup = msgspec.msgpack.decode(_read(), type=Setup)
    compiler = GrammarCompiler(setup.files, setup.vocab_size, setup.eos_token_ids)
    _limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + _MEMORY_BYTES)
    _limit(resource.RLIMIT_STACK, _STACK_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    while True:
        message = _read()
        signal.setitimer(signal.ITIMER_PROF, COMPILE_CPU_S)  # Its signal ends the process.
        try:
            grammar = compose(msgspec.json.decode(message, type=Constraint), compiler.special_id)
            compiler.compile(grammar)
            verdict = msgspec.msgpack.encode(Verdict(grammar))
        except Exception as error:
            reason = str(error) or type(error).__name__
            if isinstance(error, KeyError):
                reason = f"{error} is missing"
            verdict = msgspec.msgpack.encode(Verdict(problem=reason[:500].encode(errors="replace").decode()))
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(frame(verdict))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
