"""A thought and a forced call whose arguments are not JSON come out the same from a fleet as from one engine."""

import contextlib
import json

import psutil
import pytest
import tokenizers

from tests.support.bodies import CHAT, joined_choices
from tests.support.chat_model import QUESTION, tool
from tests.support.models import copy_tokenizer, save_random_model
from tests.support.processes import launch, serve
from tests.support.templates import TEMPLATES

pytestmark = pytest.mark.slow

TEMPLATE = TEMPLATES["qwen3_coder"].replace("'(assistant)'", "'(assistant)<think>'")
PROPERTIES = {"code": {"type": "string", "pattern": "^[a-z ]{4000}$"}, "count": {"enum": [7, 8]}}
CLOSER_ID = 49152
BODY = {
    "messages": [QUESTION],
    "tools": [tool("edit", {"properties": PROPERTIES, "required": list(PROPERTIES)}, strict=True)],
    "tool_choice": {"type": "function", "function": {"name": "edit"}},
    "logit_bias": {CLOSER_ID: 8},  # So that a random model soon ends its thought.
    "seed": 1,
    "max_tokens": 4000,
    "return_token_ids": True,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smollm_folder):
    model = save_random_model(tmp_path_factory.mktemp("thinks"), vocab_size=CLOSER_ID + 1, max_position_embeddings=8192)
    path = copy_tokenizer(smollm_folder, model) / "tokenizer.json"
    backend = tokenizers.Tokenizer.from_file(str(path))
    backend.add_special_tokens(["</think>"])
    path.unlink()
    backend.save(str(path))
    return model


def test_a_forced_call_is_the_same_through_a_handoff_a_kill_and_the_router(folder):
    flags = "--threads", 1, "--chat-template", TEMPLATE
    with serve(folder, *flags) as single:
        (expected,) = joined_choices(single.events(CHAT, BODY))
        assert expected["delta"]["reasoning"]
        assert expected["finish_reason"] == "tool_calls"
        arguments = json.loads(expected["calls"].removeprefix("edit"))
        assert (len(arguments["code"]), type(arguments["count"])) == (4000, int)

        with serve(folder, *flags) as second:
            ports = [each.address.rpartition(":")[2] for each in (single, second)]
            with launch("router", folder, "--router-port", 0, "--endpoint-ports", *ports, *flags[2:]) as router:
                assert joined_choices(router.events(CHAT, BODY)) == [expected]
                assert router.total("handoff_tokens")

    with serve(folder, *flags, "--prefill", 1, "--decode", 1) as fleet:
        assert joined_choices(fleet.events(CHAT, BODY)) == [expected]
        assert fleet.total("handoff_tokens")
        with contextlib.closing(fleet.send(CHAT, BODY | {"stream": True})) as connection:
            lines, decoder = [], psutil.Process(fleet.engines("pid")[1])
            response = connection.getresponse()
            while not lines or b'"arguments"' not in lines[-1]:
                lines.append(response.readline())
                assert lines[-1]
            decoder.kill()
            lines += response
        assert joined_choices(json.loads(line[6:]) for line in lines if line.startswith(b"data: {")) == [expected]
        assert fleet.total("failovers") == 1
