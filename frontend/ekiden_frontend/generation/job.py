"""A request that is running on the fleet: one stream for each of its prompts, merged and turned into text."""

import asyncio
import functools
from collections.abc import AsyncIterator

from msgspec.structs import replace

from ekiden_frontend.fleet.fleet import Fleet
from ekiden_frontend.fleet.routed_stream import RoutedStream, Routing
from ekiden_frontend.fleet.versions import Span, Version
from ekiden_frontend.generation.arrivals import Arrival
from ekiden_frontend.generation.collected import CollectedChoice, charge_for_tokens
from ekiden_frontend.generation.outputs import Output, TextStream, TokenSource
from ekiden_frontend.generation.request import PreparedRequest
from ekiden_frontend.monitoring.meter import RequestMeter
from ekiden_frontend.monitoring.monitor import Monitor
from ekiden_frontend.text.tokenizer import Tokenizer
from ekiden_transport.errors import EkidenError, InvalidRequestError, with_field_renamed
from ekiden_transport.protocol.messages import Submit


def start_streams(fleet: Fleet, arrival: Arrival, submits: list[Submit], routing: Routing | None) -> list[RoutedStream]:
    """Start all of a request's prompts, or none if the fleet has no room. Each can also be aborted by itself."""
    fleet.check_available(len(submits))
    streams = []
    for index, submit in enumerate(submits):
        names = arrival.base_id, arrival.reply_id, f"{arrival.reply_id}-{index}"
        streams.append(fleet.start(submit, names, routing))
        if arrival.is_aborted:
            streams[-1].abort()
    return streams


class Job:
    """Yields the pieces of all of a request's choices. The caller must close it, which aborts what is unfinished.

    A choice's index is `prompt index * n + its index within the prompt`.
    """

    def __init__(
        self,
        arrival: Arrival,
        prepared: PreparedRequest,
        streams: list[RoutedStream],
        tokenizer: Tokenizer | None,
        monitor: Monitor,
    ) -> None:
        self.streams = streams
        self._prepared = prepared
        self._meter = RequestMeter(monitor, arrival.base_id, arrival.arrived_s, streams)
        self.usage = self._meter.usage
        on_decoded = None
        if monitor.is_debugging:
            on_decoded = functools.partial(monitor.record_span, arrival.reply_id, "detokenization")
        self._texts = [TextStream(self._source(each), tokenizer, prepared.text, on_decoded) for each in streams]
        self._pumps: list[asyncio.Task[None]] = []

    async def outputs(self) -> AsyncIterator[tuple[Output, bool]]:
        """Each piece, with whether it is the first of its choice."""
        try:
            async for output in self._pieces():
                is_first = output.index not in self.usage.choices
                self._meter.count(output.index, output)
                yield output, is_first
        except Exception as error:
            self._meter.has_failed = True
            if isinstance(error, InvalidRequestError):
                raise with_field_renamed(error, {"grammar": self._prepared.constraint_field}) from None
            raise

    async def collect(self) -> list[CollectedChoice]:
        """Each choice, in order, once all have ended. Raises if they outgrow the request's budget."""
        choices = {}
        try:
            async for output, is_first in self.outputs():
                charge_for_tokens(len(output.token_ids), self._prepared.sampling)
                if is_first:
                    choices[output.index] = CollectedChoice(output)
                choices[output.index].add(output)
        except EkidenError:
            self._meter.has_failed = True
            raise
        return [choices[index] for index in sorted(choices)]

    def version_of(self, index: int) -> Version:
        """The version of the weights that made a choice's latest piece."""
        prompt, choice = divmod(index, self._prepared.sampling.n)
        return self.streams[prompt].history.version_after(choice, self._num_tokens(index))

    def spans(self, index: int) -> list[Span]:
        """A choice's tokens so far, by the version that made them."""
        prompt, choice = divmod(index, self._prepared.sampling.n)
        return self.streams[prompt].history.spans(choice, self._num_tokens(index))

    def versions(self) -> list[Version]:
        """Those that have made any token so far, oldest first. With no token yet, the one that is to make them."""
        made = {span.version for index in self.usage.choices for span in self.spans(index)}
        return sorted(made, key=lambda version: version.number) or [self.version_of(0)]

    def close(self) -> None:
        for stream in self.streams:
            if self.usage.unfinished:
                stream.abort()  # No client will learn of any KV that it exported.
            stream.close()
        for pump in self._pumps:
            pump.cancel()
        self._meter.close()

    def _source(self, stream: RoutedStream) -> TokenSource:
        return stream

    def _pieces(self) -> AsyncIterator[Output]:
        return self._texts[0] if len(self._texts) == 1 else self._merged()

    def _num_tokens(self, index: int) -> int:
        return self.usage.choices[index].num_tokens if index in self.usage.choices else 0

    async def _merged(self) -> AsyncIterator[Output]:
        merged: asyncio.Queue[Output | Exception] = asyncio.Queue(1)

        async def pump(text: TextStream, first_index: int) -> None:
            try:
                async for output in text:
                    await merged.put(replace(output, index=first_index + output.index))
            except Exception as error:
                await merged.put(error)

        n = self._prepared.sampling.n
        self._pumps = [asyncio.create_task(pump(text, index * n)) for index, text in enumerate(self._texts)]
        while self.usage.unfinished:
            item = await merged.get()
            if isinstance(item, Exception):
                raise item
            yield item
