"""Works out each layer's shape from a config, and refuses by name what would be computed wrongly."""

import math
from dataclasses import replace

from ekiden_engine.checkpoint.config_file import LayerOverrides, Settings
from ekiden_engine.checkpoint.layers import (
    AttentionConfig,
    ExpertsConfig,
    LatentConfig,
    LayerConfig,
    MixerConfig,
    RecurrenceConfig,
)
from ekiden_engine.checkpoint.rope_config import RopeConfig
from ekiden_engine.checkpoint.settings import unsupported_option
from ekiden_transport.errors import StartupError

_FULL, _SLIDING, _RECURRENT, _DENSE, _SPARSE = "full_attention", "sliding_attention", "linear_attention", "mlp", "moe"
_OTHER_SPELLINGS = {"M": _RECURRENT, "*": _FULL, "-": _DENSE, "E": _SPARSE, "mamba": _RECURRENT, "attention": _FULL}


def read_layers(settings: Settings, rope: RopeConfig, window_rope: RopeConfig) -> tuple[LayerConfig, ...]:
    """Every layer of a model. `window_rope` is for those with a sliding window."""
    departures = settings.departures
    kinds = _layer_kinds(settings)
    num_unshared = len(kinds) - departures.num_kv_shared_layers
    layers: list[LayerConfig] = []
    for index, kind in enumerate(kinds):
        mixer = _mixer(settings, index, kind, window_rope if kind == _SLIDING else rope)
        width = settings.file.intermediate_size
        if index >= num_unshared:
            mixer = _sharing_kv(mixer, [each.mixer for each in layers[: max(0, num_unshared)]])
            width *= 2 if departures.use_double_wide_mlp else 1
        experts = _experts(settings) if _is_sparse(settings, index, kind) else None
        if settings.family.has_single_blocks:
            has_dense = kind == _DENSE
        else:
            has_dense = experts is None or bool(settings.family.experts and settings.family.experts.beside_mlp)
        layers.append(LayerConfig(mixer, width if has_dense else 0, experts))
    if not any(each.mixer for each in layers):
        raise _misfit("no layer has attention or a recurrence")
    return tuple(layers)


def _layer_kinds(settings: Settings) -> list[str]:
    family, file, departures, _ = settings
    listed = file.layer_types or departures.hybrid_override_pattern
    if family.has_single_blocks and listed:
        return _known([_OTHER_SPELLINGS.get(each, each) for each in listed], _FULL, _RECURRENT, _DENSE, _SPARSE)
    if file.num_hidden_layers is None or family.has_single_blocks:
        raise _misfit(f"it has no {'hybrid_override_pattern' if family.has_single_blocks else 'num_hidden_layers'}")
    for name in ("no_rope_layers", "mlp_layer_types"):
        if len(getattr(departures, name) or range(file.num_hidden_layers)) < file.num_hidden_layers:
            raise _misfit(f"{name} has fewer entries than there are layers")
    kinds = [_usual_kind(settings, index) for index in range(file.num_hidden_layers)]
    if file.layer_types is not None:
        listed = _known(file.layer_types, _FULL, _RECURRENT if family.recurrence else _SLIDING)
        may_choose = family.recurrence or family.windows in ("chosen", "pattern", "unrotated")  # Others ignore it.
        is_honoured = may_choose or not file.sliding_window or listed == kinds
        if len(listed) != len(kinds) or not is_honoured:
            raise unsupported_option("layer_types", sorted(set(listed)))
        if may_choose:
            kinds = listed.copy()
    if departures.ends_with_full_attention:
        kinds[-1] = _FULL
    return kinds


def _usual_kind(settings: Settings, index: int) -> str:
    """A layer's kind in a config that does not list them."""
    family, file, departures, _ = settings
    if (index + 1) % departures.full_attention_interval:
        return _RECURRENT
    is_sliding = {
        "none": False,
        "all": True,
        "switched": file.use_sliding_window,
        "chosen": file.use_sliding_window and index >= file.max_window_layers,
        "pattern": (index + 1) % file.sliding_window_pattern != 0,
        "unrotated": file.use_sliding_window and not _rotates(settings, index),
    }
    return _SLIDING if is_sliding[family.windows] else _FULL


def _known(kinds: list[str], *known: str) -> list[str]:
    if not set(known).issuperset(kinds):
        raise unsupported_option("layer_types", sorted(set(kinds)))
    return kinds


def _rotates(settings: Settings, index: int) -> bool:
    departures = settings.departures
    if departures.no_rope_layers:
        return bool(departures.no_rope_layers[index])
    if departures.no_rope_layer_interval:
        return (index + 1) % departures.no_rope_layer_interval != 0
    return settings.family.rotation != "none"


def _mixer(settings: Settings, index: int, kind: str, rope: RopeConfig) -> MixerConfig | None:
    if kind in (_DENSE, _SPARSE):
        return None
    if kind == _RECURRENT:
        return _recurrence(settings)
    if settings.departures.kv_lora_rank:
        return _latent(settings, rope)
    return _attention(settings, index, kind == _SLIDING, rope)


def _attention(settings: Settings, index: int, is_sliding: bool, rope: RopeConfig) -> AttentionConfig:
    _, file, departures, _ = settings
    own = _overrides(settings, index, is_sliding)
    num_kv_heads = own.num_key_value_heads or file.num_key_value_heads or file.num_attention_heads
    head_dim = own.head_dim or file.head_dim or file.hidden_size // file.num_attention_heads
    if file.num_attention_heads % num_kv_heads:
        raise _misfit("num_attention_heads is not a multiple of num_key_value_heads")
    if is_sliding and file.sliding_window is not None and file.sliding_window < 1:
        raise unsupported_option("sliding_window", file.sliding_window)
    _check_rotation(settings, rope, head_dim)
    scale = (head_dim / (departures.query_pre_attn_scalar or head_dim)) ** 0.5
    if departures.attention_multiplier:
        scale = departures.attention_multiplier * head_dim**0.5
    return AttentionConfig(
        num_query_heads=file.num_attention_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        scale=scale,
        window=file.sliding_window if is_sliding else None,
        rope=rope if _rotates(settings, index) else None,
        values_are_keys=departures.attention_k_eq_v and not is_sliding,
    )


def _overrides(settings: Settings, index: int, is_sliding: bool) -> LayerOverrides:
    """A layer's own heads. Published configs give those of the global layers, and transformers saves each layer's."""
    departures = settings.departures
    if departures.per_layer_config is not None:  # Its keys are layers' numbers, padded with zeros.
        own = (each for name, each in departures.per_layer_config.items() if name.lstrip("0") == str(index).lstrip("0"))
        return next(own, LayerOverrides())
    if is_sliding:
        return LayerOverrides()
    num_kv_heads = departures.num_global_key_value_heads if departures.attention_k_eq_v else None
    return LayerOverrides(departures.global_head_dim, num_kv_heads)


def _sharing_kv(mixer: MixerConfig | None, unshared: list[MixerConfig | None]) -> AttentionConfig:
    """The layer, reading the KV of the last one like it that has any."""
    if not isinstance(mixer, AttentionConfig) or mixer not in unshared:
        raise _misfit("num_kv_shared_layers leaves a layer with no earlier one of its kind")
    return replace(mixer, kv_layer=max(index for index, each in enumerate(unshared) if each == mixer))


def _latent(settings: Settings, rope: RopeConfig) -> LatentConfig:
    departures = settings.departures
    _check_rotation(settings, rope, departures.qk_rope_head_dim)
    scale = (departures.qk_nope_head_dim + departures.qk_rope_head_dim) ** -0.5
    if rope.rope_type != "default" and rope.mscale_all_dim:
        scale *= (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor or 1, 1))) ** 2
    return LatentConfig(
        num_heads=settings.file.num_attention_heads,
        query_rank=departures.q_lora_rank,
        latent_dim=departures.kv_lora_rank,
        plain_dim=departures.qk_nope_head_dim,
        rotated_dim=departures.qk_rope_head_dim,
        value_dim=departures.v_head_dim,
        scale=scale,
        rope=rope,
        is_interleaved=departures.rope_interleave,
    )


def _recurrence(settings: Settings) -> RecurrenceConfig:
    family, _, departures, _ = settings
    assert family.recurrence is not None
    if departures.linear_num_value_heads % departures.linear_num_key_heads:
        raise _misfit("the recurrence's value heads are not a multiple of its key heads or groups")
    return RecurrenceConfig(
        kind=family.recurrence,
        num_heads=departures.linear_num_value_heads,
        num_key_heads=departures.linear_num_key_heads,
        key_dim=departures.linear_key_head_dim,
        value_dim=departures.linear_value_head_dim,
        num_taps=departures.linear_conv_kernel_dim,
        has_tap_bias=departures.use_conv_bias,
    )


def _check_rotation(settings: Settings, rope: RopeConfig, head_dim: int) -> None:
    num_rotated = rope.num_rotated(head_dim)
    if head_dim % 2 or num_rotated % 2 or num_rotated == 0:
        raise _misfit(f"head_dim is {head_dim}, and rotary embeddings need an even size")
    if num_rotated < head_dim and settings.family.rotation == "whole":  # transformers ignores it there.
        raise unsupported_option("partial_rotary_factor", rope.partial_rotary_factor)
    if rope.llama_4_scaling_beta is not None and not settings.departures.scales_queries_by_position:
        raise unsupported_option("llama_4_scaling_beta", rope.llama_4_scaling_beta)
    if rope.rope_type == "longrope" and not len(rope.short_factor) == len(rope.long_factor) == num_rotated // 2:
        raise _misfit(f"longrope needs {num_rotated // 2} short and long factors")


def _is_sparse(settings: Settings, index: int, kind: str) -> bool:
    family, _, departures, _ = settings
    if family.has_single_blocks:
        return kind == _SPARSE
    if family.experts is None or not departures.enable_moe_block:
        return False
    if departures.mlp_layer_types:
        return departures.mlp_layer_types[index] == "sparse"
    is_dense = index < departures.first_k_dense_replace or index in (departures.mlp_only_layers or ())
    return not is_dense and (index + 1) % departures.decoder_sparse_step == 0


def _experts(settings: Settings) -> ExpertsConfig:
    _, file, departures, _ = settings
    count, num_chosen = file.num_local_experts or file.num_experts or 0, file.num_experts_per_tok
    if count < max(2, num_chosen):
        raise _misfit(f"{count} experts, of which a token uses {num_chosen}")
    group_size, num_left_over = divmod(count, departures.n_group)
    if num_left_over or group_size < 2 or not num_chosen / group_size <= departures.topk_group <= departures.n_group:
        raise _misfit(f"n_group and topk_group cannot choose {num_chosen} of {count} experts")
    width = file.moe_intermediate_size or file.intermediate_size
    shared_width = departures.shared_expert_intermediate_size
    return ExpertsConfig(
        num_experts=count,
        num_chosen=num_chosen,
        width=width,
        renormalizes=file.norm_topk_prob,
        num_groups=departures.n_group,
        num_chosen_groups=departures.topk_group,
        scale=departures.routed_scaling_factor,
        shared_width=departures.n_shared_experts * width if shared_width is None else shared_width,
        latent_width=departures.moe_latent_size,
    )


def _misfit(problem: str) -> StartupError:
    return StartupError(f"unsupported config: {problem}; check config.json")
