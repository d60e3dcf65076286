"""Checks whether a model will load, from its configs and listings alone.

`ekiden inspect` reports all that the checks find. A start makes the same ones before it downloads any weights, and
stops at the first that fails.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from msgspec import Struct

from ekiden_engine.checkpoint.config import check_format, read_architecture, read_model_config
from ekiden_engine.checkpoint.description import family_name, format_name, has_tokenizer, measure_weights
from ekiden_engine.checkpoint.files import check_weight_files, find_model
from ekiden_engine.checkpoint.found import FoundModel
from ekiden_engine.checkpoint.gguf.model import is_gguf
from ekiden_engine.checkpoint.hub import check_room
from ekiden_engine.config import EngineConfig
from ekiden_engine.devices import assign_devices, choose_device
from ekiden_engine.host import available_memory_bytes
from ekiden_engine.speculation.draft_model import check_can_draft
from ekiden_transport.errors import StartupError
from ekiden_transport.support.cuda_driver import list_cards

logger = logging.getLogger(__name__)

_Check = Callable[[], object]  # It raises `StartupError` if it fails.


class Report(Struct, kw_only=True):
    """What `ekiden inspect` says of a model. A figure that an unsupported architecture hides is None."""

    model: str
    supported: bool  # Whether both its architecture and its format are.
    family: str
    format: str
    max_model_len: int | None
    weight_bytes: int | None
    kv_bytes_per_token: int | None
    cache_bytes_per_sequence: int | None  # On top of that, for sliding windows and a recurrent state.
    download_bytes: int
    device: str
    missing: list[str]  # Each thing that keeps `ekiden serve MODEL` from starting on this host.


def inspect_model(model: str) -> Report:
    """Report on a model for one engine with the default options. Raise `StartupError` if it cannot be found or read."""
    found = find_model(model)
    (config,) = assign_devices(choose_device(EngineConfig(model=model)), 1)
    architecture_problems = _failures(partial(read_architecture, found.path))
    architecture = None if architecture_problems else read_architecture(found.path)
    problems = architecture_problems + _failures(partial(check_format, found.path))
    is_supported = not problems
    checks = _checks(config, [found], [config], needs_tokenizer=True, is_supported=is_supported)
    weight_bytes = None if found.lacking else found.weight_bytes
    if is_supported:
        weight_bytes = _bytes_in_memory(config, found) or None
    return Report(
        model=model,
        supported=is_supported,
        family=family_name(found.path),
        format=format_name(found.path),
        max_model_len=architecture.context_len if architecture else None,
        weight_bytes=weight_bytes,
        kv_bytes_per_token=architecture.kv_bytes_per_token if architecture else None,
        cache_bytes_per_sequence=architecture.cache_bytes_per_sequence if architecture else None,
        download_bytes=found.download_bytes,
        device=config.device,
        missing=problems + _failures(*checks),
    )


def obtain_model(config: EngineConfig, engines: Sequence[EngineConfig], needs_tokenizer: bool = True) -> Path:
    """Check the model and any draft model, download their weights, and return the model's path.

    `engines` are those that will load it on this host, from `assign_devices`. With none, no weights are fetched.
    """
    with_weights = config.reads_weights and bool(engines)
    names = [config.model]
    if engines and config.speculative not in (None, "ngram"):
        names.append(str(config.speculative))
    models = []
    for name in names:
        models.append(find_model(name, with_weights))
        read_model_config(models[-1].path)
    for check in _checks(config, models, engines, needs_tokenizer):
        check()
    paths = [each.with_weights() if with_weights else each.path for each in models]
    return paths[0]


def check_host_memory(config: EngineConfig, models: list[FoundModel], num_engines: int) -> None:
    """Raise `StartupError` unless that many engines on the CPU can each hold these models' weights."""
    needed = num_engines * sum(_bytes_in_memory(config, each) for each in models)
    if needed > (available := available_memory_bytes()):
        raise StartupError(f"the weights need {_gib(needed)}, and {_gib(available)} is free; try a smaller model")


def _checks(
    config: EngineConfig,
    models: list[FoundModel],
    engines: Sequence[EngineConfig],
    needs_tokenizer: bool,
    is_supported: bool = True,
) -> Iterator[_Check]:
    """The checks beyond architecture and format. `models` are the served one and any draft model."""
    model, *drafts = models
    if config.reads_weights and engines:
        for each in models:
            yield partial(check_weight_files, each)
    if not config.tokens_only:
        yield partial(_check_tokenizer, config, model.path, needs_tokenizer)
    if not (is_supported and engines):
        return
    yield partial(_check_options, engines, model.path)
    if engines[0].device == "cuda":
        yield partial(_check_gpu_memory, engines, models)
    else:
        yield partial(check_host_memory, config, models, len(engines))
    if config.reads_weights and (download_bytes := sum(each.download_bytes for each in models)):
        yield partial(check_room, download_bytes)
        for draft in drafts:  # It is slow, and each engine makes it too, so it is made here only to spare a download.
            yield partial(check_can_draft, config, model.path, draft.path)


def _failures(*checks: _Check) -> list[str]:
    problems = []
    for check in checks:
        try:
            check()
        except StartupError as error:
            problems.append(str(error))
    return problems


def _check_tokenizer(config: EngineConfig, path: Path, is_needed: bool) -> None:
    if has_tokenizer(path) or not is_needed:
        return
    lack = f"{config.model} has no {'tokenizer' if is_gguf(path) else 'tokenizer.json'}"
    if config.reads_weights:
        raise StartupError(f"{lack}; --tokens-only serves it in token ids")
    logger.warning("%s, so it is served in token ids alone", lack)


def _check_options(engines: Sequence[EngineConfig], path: Path) -> None:
    model = read_architecture(path)
    for engine in engines:
        engine.context_len(model)
        engine.check_ranks(model)
        engine.check_drafts(model)


def _check_gpu_memory(engines: Sequence[EngineConfig], models: list[FoundModel]) -> None:
    """An engine's first rank has at least an even share of the model, and all of any draft model."""
    cards = list_cards()
    for engine in engines:
        served, *drafts = (_bytes_in_memory(engine, each) for each in models)
        needed = served // engine.tensor_parallel_size + sum(drafts)
        card = cards[int((engine.device_ids or "0").split(",")[0])]
        if needed > (allowed := card.memory_bytes * engine.gpu_memory_utilization):
            raise StartupError(
                f"the weights need {_gib(needed)} on GPU {card.number}, and the engine may use {_gib(allowed)} of it; "
                "try a smaller model, or a larger --tensor-parallel-size"
            )


def _bytes_in_memory(config: EngineConfig, model: FoundModel) -> int:
    """0 if it cannot be told, which happens only to a model that is refused for its missing files."""
    size = measure_weights(model, is_dummy=not config.reads_weights)
    return size.in_memory(int8=config.quantization == "int8", is_on_gpu=config.device == "cuda") if size else 0


def _gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.1f} GiB"
