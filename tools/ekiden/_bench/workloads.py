"""What is sent, and when. Prompts are random, so a prefix cache helps only where a prefix is shared.

Only the standard library is used here, because peers that run in process import it from their own environments.
"""

import itertools
import random
from dataclasses import dataclass

_TOKEN_IDS = range(300, 30_000)  # Past the special tokens, and within any common vocabulary.
_WORDS = (  # noqa: SIM905
    "time year people way day man thing life child world school state family group country problem hand part place "
    "case week company system program question work number night point home water room mother area money story fact "
    "month book eye job word business side kind head house service friend father power hour game line end member law "
    "car city name team idea body back"
).split()


@dataclass(frozen=True)
class Workload:
    """The requests of one round: how many, how many at once, and their lengths in tokens.

    With a `rate`, in requests per second, arrivals do not wait for answers, and `concurrency` is only a cap.
    """

    requests: int
    concurrency: int
    prompt: int
    output: int
    shared_prefix: int = 0
    rate: float | None = None

    def prompts(self, rng: random.Random | None = None) -> list[list[int]]:
        prefix = random_tokens(self.shared_prefix, rng)
        return [prefix + random_tokens(self.prompt, rng) for _ in range(self.requests)]

    def arrivals_s(self, rng: random.Random) -> list[float] | None:
        """When each request arrives, or None if there is no rate.

        The times are a Poisson process from its first arrival on, stretched so that even a short round has the stated
        rate.
        """
        if self.rate is None:
            return None
        times = list(itertools.accumulate((rng.expovariate(1) for _ in range(self.requests - 1)), initial=0.0))
        stretch = (self.requests - 1) / self.rate / (times[-1] or 1)
        return [stretch * each for each in times]


WARM_UP = Workload(requests=1, concurrency=1, prompt=32, output=8)
WORKLOADS = {
    "single": Workload(requests=3, concurrency=1, prompt=32, output=128),
    "batch": Workload(requests=16, concurrency=16, prompt=128, output=128),
    "long": Workload(requests=2, concurrency=1, prompt=2048, output=16),
    "agents": Workload(requests=16, concurrency=8, prompt=32, output=32, shared_prefix=1024),
}


def random_tokens(count: int, rng: random.Random | None = None) -> list[int]:
    return (rng or random).choices(_TOKEN_IDS, k=count)


def as_text(token_ids: list[int]) -> str:
    """A common word for each id, which most tokenizers read as one token."""
    return " ".join(_WORDS[each % len(_WORDS)] for each in token_ids)
