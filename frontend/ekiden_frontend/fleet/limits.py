"""What a fleet can promise, whichever of its engines a request meets. It is settled when the request is accepted."""

from collections.abc import Sequence

from msgspec.structs import replace

from ekiden_transport.errors import StartupError
from ekiden_transport.protocol.fingerprint import describe_difference
from ekiden_transport.protocol.messages import EngineInfo, KvTier, Submit

_LEAST_OF = ("max_model_len", "max_num_seqs", "kv_tokens", "max_logprobs", "max_loras", "max_lora_rank")


def common_info(infos: Sequence[EngineInfo]) -> EngineInfo:
    """These engines as one: the limits within which each of them can serve, and the sum of their queues."""
    for id, info in enumerate(infos):
        if difference := describe_difference(infos[0].fingerprint, info.fingerprint):
            raise StartupError(f"engines 0 and {id} cannot pair: {difference}; give them one model and the same flags")
    return replace(
        infos[0],
        **{name: min(getattr(info, name) for info in infos) for name in _LEAST_OF},
        kv_blocks=min(info.kv_blocks for info in infos),
        max_num_queued_reqs=sum(info.max_num_queued_reqs for info in infos),
        takes_updates=all(info.takes_updates for info in infos),
        kv_tiers=tuple(tier for tier in infos[0].kv_tiers if all(_has_tier(info, tier) for info in infos)),
        has_tokenizer=any(info.has_tokenizer for info in infos),
    )


def _has_tier(info: EngineInfo, tier: KvTier) -> bool:
    return any(each.id == tier.id for each in info.kv_tiers)


def check_can_join(fleet: EngineInfo, engine: EngineInfo) -> None:
    """Raise `StartupError` unless the engine could take over any request that the fleet may have accepted."""
    if difference := describe_difference(fleet.fingerprint, engine.fingerprint):
        raise StartupError(f"the engine cannot pair with the others: {difference}")
    check_has_flags(engine, fleet.takes_updates, fleet.max_loras > 0)
    needs = {name: getattr(fleet, name) for name in _LEAST_OF} | {"kv_tokens": fleet.max_sequence_len}
    for name, needed in needs.items():
        if getattr(engine, name) < needed:
            raise StartupError(f"the engine's --{name.replace('_', '-')} is {getattr(engine, name)}, under {needed}")
    if fleet.has_tokenizer and not engine.has_tokenizer:
        raise StartupError(
            "the engine has no tokenizer, so it cannot follow grammars as the others do; "
            "start it without --tokens-only, or give that flag to this server too"
        )


def check_has_flags(engine: EngineInfo, needs_updates: bool, needs_adapters: bool) -> None:
    """Raise `StartupError` if an engine, or any of a fleet, was started without a flag that this server needs."""
    if needs_updates and not engine.takes_updates:
        raise StartupError("every engine of this server must be started with --enable-weight-updates")
    if needs_adapters and not engine.max_loras:
        raise StartupError("every engine of this server must be started with --enable-lora")


def differs_only_in_weights(ours: dict[str, str], theirs: dict[str, str]) -> bool:
    """Whether two fingerprints are of the same model, but for the values of its tensors."""
    return theirs != ours and theirs == ours | {"weights": theirs.get("weights")}


def settle_length(request: Submit, fleet: EngineInfo) -> Submit:
    """Fix the length at which the request ends, so that an engine with more room than another goes no further."""
    sampling = request.sampling
    room = fleet.max_sequence_len - len(request.prompt_token_ids)
    if sampling.max_tokens is not None and sampling.max_tokens <= room:
        return request
    return replace(request, sampling=replace(sampling, max_tokens=room, min_tokens=min(sampling.min_tokens, room)))
