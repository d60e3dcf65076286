"""A helper process that runs the Python that it is sent, and answers with its process id."""

import os

from ekiden_frontend.helpers.process import limited, serve

kept = []


def answer(code):
    with limited(cpu_s=1, num_bytes=100 << 20):
        try:
            exec(code)
        except MemoryError:
            return [b"out of memory"]
    return [b"%d" % os.getpid()]


if __name__ == "__main__":
    serve(answer)
