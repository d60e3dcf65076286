"""Four fixed workloads. Prompts are fresh random ids, so a prefix cache helps only where a prefix is shared."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    prompt: int
    output: int
    shared_prefix: int = 0

    def prompts(self) -> list[list[int]]:
        prefix = random_tokens(self.shared_prefix)
        return [prefix + random_tokens(self.prompt) for _ in range(self.requests)]


WARM_UP = Workload(requests=1, concurrency=1, prompt=32, output=8)
WORKLOADS = {
    "single": Workload(requests=3, concurrency=1, prompt=32, output=128),
    "batch": Workload(requests=16, concurrency=16, prompt=128, output=128),
    "long": Workload(requests=2, concurrency=1, prompt=2048, output=16),
    "agents": Workload(requests=16, concurrency=8, prompt=32, output=32, shared_prefix=1024),
}


def random_tokens(count: int) -> list[int]:
    return random.choices(range(300, 30_000), k=count)
