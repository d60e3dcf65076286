"""Whether engines run on GPUs or on the CPU, and which GPU each gets."""

import itertools
import logging

from msgspec.structs import replace

from ekiden_engine.config import EngineConfig
from ekiden_engine.preflight import find_problem, find_risks
from ekiden_transport.errors import StartupError
from ekiden_transport.support.cuda_driver import Card, DriverError, list_cards

logger = logging.getLogger(__name__)


class _UnusableError(StartupError):
    """No GPU can serve. The message says why."""


class _NoGpuError(_UnusableError):
    """No GPU is visible at all, which is normal on a CPU host and earns no warning."""


def choose_device(config: EngineConfig) -> EngineConfig:
    """Resolve `--device auto` to cuda or cpu, and log why if it is cpu.

    Raise `StartupError` if the options need GPUs and none can serve, or if they ask a GPU for float32.
    """
    if config.device == "cpu":
        return config
    try:
        cards = _usable_cards(config)
    except _UnusableError as problem:
        if config.device == "cuda":
            raise StartupError(f"--device cuda: {problem}. --device cpu needs none of that") from None
        if flag := _flag_that_needs_gpus(config):
            raise StartupError(f"{flag} needs GPUs, but {problem}") from None
        level = logging.INFO if isinstance(problem, _NoGpuError) else logging.WARNING
        logger.log(level, "Using the CPU, because %s", problem)
        return replace(config, device="cpu")
    if config.dtype == "float32":
        raise StartupError("--dtype float32 needs --device cpu; a GPU computes in bfloat16 or float16")
    for risk in find_risks(cards[0]):  # Engines pair only on cards of one kind.
        logger.warning("%s", risk)
    return replace(config, device="cuda")


def assign_devices(config: EngineConfig, num_engines: int, sizes: list[int] | None = None) -> list[EngineConfig]:
    """A config for each engine, which names the CPU, or a GPU for each of its ranks and its share of their memory.

    `config` comes from `choose_device`. `sizes` gives each engine a tensor-parallel size of its own.
    """
    sizes = sizes or [config.tensor_parallel_size] * num_engines
    if config.device == "cpu":
        if flag := _flag_that_needs_gpus(config):
            raise StartupError(f"{flag} needs GPUs; leave it out to run on the CPU")
        return [replace(config, tensor_parallel_size=size) for size in sizes]
    if config.kv_link == "shm":
        raise StartupError("--kv-link shm is for CPU engines; between GPUs, use auto or cuda-ipc")
    ids = [card.number for card in _usable_cards(config)]
    num_ranks = sum(sizes)
    if config.device_ids is not None and len(ids) != num_ranks:
        raise StartupError(
            f"--device-ids must name one GPU for each of the {num_ranks} engines or ranks, not {len(ids)}"
        )
    if len(ids) < num_ranks:
        shared = ",".join(map(str, itertools.islice(itertools.cycle(ids), num_ranks)))
        advice = f"--device-ids {shared} lets them share" if max(sizes) <= len(ids) else "lower --tensor-parallel-size"
        needed = "as many" if max(sizes) == 1 else num_ranks
        raise StartupError(f"{num_engines} engines need {needed} GPUs, and there are {len(ids)}; {advice}")
    ids = ids[:num_ranks]
    configs = []
    for size, end in zip(sizes, itertools.accumulate(sizes), strict=True):
        own = ids[end - size : end]
        if len(set(own)) < size:
            raise StartupError("--device-ids must give the ranks of one engine different GPUs")
        most_sharers = max(ids.count(number) for number in own)
        share = config.gpu_memory_utilization / most_sharers
        configs.append(
            replace(config, device_ids=",".join(map(str, own)), gpu_memory_utilization=share, tensor_parallel_size=size)
        )
    return configs


def _usable_cards(config: EngineConfig) -> list[Card]:
    """The GPUs to serve on. Raise `_UnusableError` if there are none.

    Those that `--device-ids` names must all be able to serve. Without it, any that cannot, such as an old display card,
    is skipped.
    """
    try:
        cards = list_cards()
    except DriverError as error:
        raise _UnusableError(f"the NVIDIA driver does not start ({error}); see what `nvidia-smi` says") from None
    if not cards:
        raise _NoGpuError("no NVIDIA GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    if config.device_ids is not None:
        cards = [cards[number] for number in _parse_ids(config.device_ids, len(cards))]
    # The checks can be slow, and depend only on the kind of card.
    kinds = {card.capability: card for card in reversed(cards)}
    problems = {capability: problem for capability, card in kinds.items() if (problem := find_problem(card))}
    usable = [card for card in cards if card.capability not in problems]
    if not usable or (problems and config.device_ids is not None):
        raise _UnusableError(problems[max(problems)])
    return usable


def _flag_that_needs_gpus(config: EngineConfig) -> str | None:
    if config.device_ids is not None:
        return "--device-ids"
    return f"--kv-link {config.kv_link}" if config.kv_link in ("cuda-ipc", "nccl") else None


def _parse_ids(text: str, count: int) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) < count for word in words):
        raise StartupError(f"--device-ids must be GPU numbers from 0 to {count - 1}, such as 0,0; not {text!r}")
    return list(map(int, words))
