"""Timings and totals under MLC's names. With `--enable-debug`, they go into `usage.extra` and the debug routes."""

from collections import Counter, defaultdict

from ekiden_frontend.http.replies import Json
from ekiden_frontend.monitoring.usage import Usage
from ekiden_frontend.service import Service


def request_timings(usage: Usage) -> dict[str, float]:
    """The counts and speeds of one request."""
    start_s = usage.arrived_s
    first_s = min((each.first_s for each in usage.choices.values()), default=start_s)
    last_s = max((each.last_s for each in usage.choices.values()), default=start_s)
    num_prefilled = usage.num_prompt_tokens - usage.num_cached_tokens
    num_decoded = max(0, usage.num_output_tokens - len(usage.choices))
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_output_tokens,
        "prefill_tokens": num_prefilled,
        "decode_tokens": num_decoded,
        "jump_forward_tokens": 0,
        "prefill_tokens_per_s": num_prefilled / max(first_s - start_s, 1e-6),
        "decode_tokens_per_s": num_decoded / max(last_s - first_s, 1e-6),
        "end_to_end_latency_s": last_s - start_s,
        "ttft_s": first_s - start_s,
        "inter_token_latency_s": (last_s - first_s) * len(usage.choices) / max(1, num_decoded),
    }


async def engine_totals(service: Service) -> Json:
    """The engines' token counts and times, summed."""
    await service.fleet.refresh_metrics()
    engines, monitor = [member.metrics for member in service.fleet.members], service.monitor
    # Of the steps that only decode, by batch size.
    num_steps: Counter[int] = Counter()
    seconds: defaultdict[int, float] = defaultdict(float)
    for engine in engines:
        for size, (count, total_s) in engine.decode_steps.items():
            num_steps[size] += count
            seconds[size] += total_s
    prefill_s = sum(each.prefill_seconds for each in engines)
    decode_s = sum(seconds.values())
    num_prefilled = sum(each.prefill_tokens for each in engines)
    num_decoded_alone = sum(size * count for size, count in num_steps.items())
    return {
        "engine_prefill_time_sum": prefill_s,
        "engine_decode_time_sum": decode_s,
        "engine_jump_forward_time_sum": 0.0,
        "prompt_tokens_sum": monitor.metrics.total("prompt_tokens"),
        "completion_tokens_sum": monitor.metrics.total("generation_tokens"),
        "prefill_tokens_sum": num_prefilled,
        "decode_tokens_sum": sum(each.decode_tokens for each in engines),
        "jump_forward_tokens_sum": 0,
        "prefill_tokens_per_s": num_prefilled / prefill_s if prefill_s else 0.0,
        "decode_tokens_per_s": num_decoded_alone / decode_s if decode_s else 0.0,
        "last_finished_request": request_timings(monitor.last_finished) if monitor.last_finished else {},
        "spec_decode": {
            name: sum(getattr(each, name) for each in engines) for name in ("drafts", "draft_tokens", "accepted_tokens")
        },
        "decode_time_by_batch_size": {str(size): seconds[size] / num_steps[size] for size in sorted(num_steps)},
        "draft_time_by_batch_size": {},
        "verify_time_by_batch_size": {},
    }
