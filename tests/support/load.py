"""Steady load on a server, from threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import wait_until


class Load:
    """`replies` has a body's index and the reply to it, for each request so far."""

    def __init__(self):
        self.replies = []
        self.senders = []

    def wait_for(self, count):
        """Return once that many more requests have been answered."""
        wanted = len(self.replies) + count
        wait_until(lambda: len(self.replies) >= wanted or [each.result() for each in self.senders if each.done()])


@contextlib.contextmanager
def steady_load(server, bodies):
    """Send each completion again and again, all at once. Any status but 200 fails the test."""
    load, stopping = Load(), threading.Event()

    def send(index):
        while not stopping.is_set():
            load.replies.append((index, server.ok("/v1/completions", bodies[index])))

    with ThreadPoolExecutor(len(bodies)) as pool:
        load.senders = [pool.submit(send, index) for index in range(len(bodies))]
        try:
            yield load
        finally:
            stopping.set()
    for sender in load.senders:
        sender.result()
