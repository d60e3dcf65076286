"""Stops a fleet from generating, as a trainer asks before it changes the weights. Engines know nothing of it."""

from collections.abc import Callable, Iterator
from typing import Literal

from ekiden_frontend.fleet.members import Members
from ekiden_frontend.fleet.rollout import Rollout
from ekiden_frontend.fleet.routed_stream import RoutedStream
from ekiden_transport.errors import EngineUnavailableError

PauseMode = Literal["abort", "wait", "keep"]


class Pause:
    """Whether a fleet is paused, and what that does to its requests.

    `abort` ends the open ones and `wait` lets them finish, and both refuse new ones. `keep` holds the open and the new
    alike, off the engines, and gives them each version that becomes current meanwhile.
    """

    def __init__(self, members: Members, rollout: Rollout, open_streams: Callable[[], Iterator[RoutedStream]]) -> None:
        self.mode: PauseMode | None = None
        self._members = members
        self._rollout = rollout
        self._open_streams = open_streams

    def begin(self, mode: PauseMode) -> None:
        """Pause, or change the mode of a pause."""
        self.mode = mode
        for stream in list(self._open_streams()):
            if mode == "abort":
                stream.abort()
            elif mode == "keep":
                stream.keep()
            else:
                stream.resume()
        self.note_version()
        self._members.note_change()

    def end(self) -> None:
        self.mode = None
        for stream in list(self._open_streams()):
            stream.resume()
        self._members.note_change()

    async def wait_until_quiet(self) -> bool:
        """Return once no request is generating, or else False once the pause has ended."""
        while self.mode == "wait" and any(self._open_streams()):
            await self._members.next_change()
        return self.mode is not None

    def check_admits(self) -> None:
        if self.mode in ("abort", "wait"):
            raise EngineUnavailableError("the server is paused; retry once it has been resumed")

    def note_version(self) -> None:
        """Give the current version to the requests that are kept."""
        if self.mode == "keep":
            for stream in self._open_streams():
                stream.cross_to(self._rollout.current)
