"""What a reply's format reads of its request and its job, for tests that give it the outputs themselves."""

from types import SimpleNamespace

from ekiden_frontend.fleet.versions import Version


def received_request(service, body):
    names = {"model_name": "m", "base_id": "1", "reply_id": "1"}
    return SimpleNamespace(service=service, body=body, created_s=0, call_seed=lambda choice: None, **names)


def job_with(outputs=None):
    return SimpleNamespace(
        usage=SimpleNamespace(num_prompt_tokens=0, num_cached_tokens=0, num_output_tokens=0, num_total_tokens=0),
        streams=[SimpleNamespace(request=SimpleNamespace(adapter=None))],
        versions=lambda: [Version(0, "0", {})],
        spans=lambda index: [],
        outputs=outputs,
    )
