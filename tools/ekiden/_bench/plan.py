"""Turns the command's flags into servers and cases, and refuses those that make no sense."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlsplit

from ekiden._bench.timing import Dialect
from ekiden._bench.workloads import WORKLOADS, Workload
from ekiden_transport.errors import StartupError

N = TypeVar("N", int, float)

_CUSTOM = Workload(requests=64, concurrency=8, prompt=128, output=128)
_MAX_PROMPT_TOKENS = 100_000_000  # A round's prompts are made before its clock starts, so all are in memory.


@dataclass(frozen=True)
class Server:
    """A server to measure, and how to talk to it."""

    name: str
    url: str
    dialect: Dialect = field(default_factory=Dialect)
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Case:
    """A workload under one load. The cases that share a name make one curve."""

    name: str
    work: Workload

    @property
    def load(self) -> str:
        """The load in words, such as "8 at once" or "2 req/s"."""
        work = self.work
        if work.rate is None:
            return f"{work.concurrency} at once"
        return f"{work.rate:g} req/s" + (f", at most {work.concurrency}" if work.concurrency < work.requests else "")


@dataclass(frozen=True)
class Targets:
    """What a request must meet to count towards goodput."""

    first_token_ms: float = 1000
    per_token_ms: float = 100
    total_ms: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_positive(f"--target-{name.replace('_', '-')}", value)


@dataclass(frozen=True)
class Plan:
    """A whole benchmark: each case is run against each server, `rounds` times."""

    servers: list[Server]
    cases: list[Case]
    seed: int
    rounds: int = 1
    timeout_s: float = 600
    targets: Targets = field(default_factory=Targets)

    def __post_init__(self) -> None:
        check_positive("--rounds", self.rounds)
        check_positive("--timeout", self.timeout_s)


def plan_servers(
    urls: list[str], names: list[str], models: list[str], keys: list[str], dialect: Dialect
) -> list[Server]:
    roots = [_root(url) for url in urls]
    if names and len(names) != len(urls):
        raise StartupError(f"give --name once for each URL, not {len(names)} for {len(urls)}")
    names = names or [root.partition("://")[2] for root in roots]
    if len(set(names)) < len(names):
        raise StartupError("two servers have the same name; tell them apart with --name")
    if not all(each.isprintable() for each in (*names, *models)):
        raise StartupError("--name and --model must be printable")
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise StartupError("--api-key must be printable ASCII")
    each = zip(names, roots, _for_each("--model", models, urls), _for_each("--api-key", keys, urls), strict=True)
    return [Server(name, root, replace(dialect, model=model), key) for name, root, model, key in each]


def plan_cases(
    workloads: list[str],
    input_len: int | None,
    output_len: int | None,
    shared_prefix: int | None,
    requests: int | None,
    concurrencies: list[str],
    rates: list[str],
) -> list[Case]:
    """A case for each combination of workload, concurrency and rate. A list's entries may hold commas."""
    for flag, value in {"--input-len": input_len, "--output-len": output_len, "--requests": requests}.items():
        check_positive(flag, value)
    if (shared_prefix or 0) < 0:
        raise StartupError(f"--shared-prefix must be 0 or more, not {shared_prefix}")
    has_lengths = (input_len, output_len, shared_prefix) != (None, None, None)
    if has_lengths and workloads:
        raise StartupError("give either --workload, or --input-len, --output-len and --shared-prefix")
    if unknown := [name for name in _split(workloads) if name not in WORKLOADS]:
        raise StartupError(f"--workload takes {', '.join(WORKLOADS)}, not {unknown[0]!r}")
    shapes = {name: WORKLOADS[name] for name in _split(workloads) or WORKLOADS}
    if not workloads and (has_lengths or rates or concurrencies):
        prompt, output = input_len or _CUSTOM.prompt, output_len or _CUSTOM.output
        name = f"{prompt} in, {output} out"
        if shared_prefix:
            name = f"{shared_prefix}+{name}"
        shapes = {name: replace(_CUSTOM, prompt=prompt, output=output, shared_prefix=shared_prefix or 0)}

    cases = []
    caps = _numbers("--concurrency", concurrencies, int)
    arrival_rates = _numbers("--rate", rates, float)
    for (name, shape), cap, rate in itertools.product(shapes.items(), caps, arrival_rates):
        count = requests or max(shape.requests, cap or 0)
        if count * (shape.shared_prefix + shape.prompt) > _MAX_PROMPT_TOKENS:
            raise StartupError(f"a round may have {_MAX_PROMPT_TOKENS:,} prompt tokens; use fewer, and more --rounds")
        if cap is None:
            cap = count if rate else shape.concurrency
        cases.append(Case(name, replace(shape, requests=count, concurrency=min(count, cap), rate=rate)))
    return list(dict.fromkeys(cases))


def check_positive(flag: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise StartupError(f"{flag} must be a finite number above 0, not {value}")


def _root(url: str) -> str:
    """Check a server's URL, and return it without any /v1, which is how OpenAI's clients are given it."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        is_valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        is_valid = False
    if "@" in url:
        raise StartupError("a URL must not hold credentials, since it is printed and saved; use --api-key")
    if not is_valid or parts.query or parts.fragment or not url.isprintable() or " " in url:
        raise StartupError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _for_each(flag: str, values: list[str], urls: list[str]) -> list[str | None]:
    """A flag's value for each URL, where the flag was given once for each, once for all, or not at all."""
    if len(values) not in (0, 1, len(urls)):
        raise StartupError(f"give {flag} once, or once for each URL, not {len(values)} for {len(urls)}")
    if not values:
        return [None] * len(urls)
    if len(values) == 1:
        values = values * len(urls)
    return [value or None for value in values]  # An empty value leaves the flag out for that URL.


def _split(values: list[str]) -> list[str]:
    return [each.strip() for value in values for each in value.split(",")]


def _numbers(flag: str, values: list[str], kind: Callable[[str], N]) -> Sequence[N | None]:
    """The numbers that a flag lists, or a single None if it was not given.

    They are in rising order, so that an overloaded server's backlog cannot spill into a lighter case.
    """
    try:
        numbers: list[N] = [kind(each) for each in _split(values)]
    except ValueError:
        raise StartupError(f"{flag} takes numbers such as 1,2,4, not {','.join(values)!r}") from None
    for number in numbers:
        check_positive(flag, number)
    return sorted(numbers) if numbers else (None,)
