"""Each release's client library, key file, `--config` file and router, against this tree's engines and server."""

import json
import re
import subprocess
import tomllib

import pytest

from ekiden import Client, EngineUnavailableError
from tests.compatibility import client_program
from tests.support.bodies import COMPLETIONS, completion
from tests.support.manual import examples
from tests.support.processes import EKIDEN, launch
from tests.support.released import RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def released_tree(release, tmp_path_factory):
    """The release's files. A test that needs them is skipped if the clone lacks the commit."""
    release.skip_unless_in_clone()
    tree = tmp_path_factory.mktemp(release.name)
    release.extract(tree)
    return tree


@pytest.fixture(scope="module")
def key(release, tmp_path_factory, request):
    """From the release's `ekiden keygen`. Without its code, today's serves for the tests that still run."""
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    if release.is_in_clone:
        release.run_python(request.getfixturevalue("released_tree"), "-m", "ekiden", "keygen", path)
    else:
        subprocess.run([*EKIDEN, "keygen", path], check=True)
    return path


@pytest.fixture(scope="module")
def engines(release, key, tiny_chat_folder):
    """Two of this tree's, started from the release's `--config` file. It puts them on TCP, behind the key."""
    stored = (release.stored_files / "engine.toml").read_text()
    config = key.with_name("engine.toml")
    config.write_text(re.sub(r"^device-ids = .*$", "", stored, flags=re.MULTILINE))  # It needs a GPU.
    arguments = "engine", tiny_chat_folder, "--config", config
    with launch(*arguments, cwd=key.parent) as prefill, launch(*arguments, cwd=key.parent) as decode:
        yield prefill, decode


@pytest.fixture(scope="module")
def runs(release, released_tree, key, engines, tiny_embedding_folder):
    """What `client_program` sees with the release's library, and with today's."""
    prefill, decode = engines
    with launch("engine", tiny_embedding_folder, "--threads", 1) as embedder:
        arguments = {
            "prefill_address": prefill.address,
            "decode_address": decode.address,
            "embedding_address": embedder.address,
            "key": str(key),
        }
        released = json.loads(release.run_python(released_tree, client_program.__file__, json.dumps(arguments)))
        with Client(decode.address, cluster_key=key) as client:
            same_metrics = client_program.as_json(client.metrics())  # They have times, which another run would change.
        return released, client_program.run(**arguments) | {"metrics": same_metrics}


def without_newer_fields(today, released):
    """Today's value, less the fields that have been added since the release."""
    if isinstance(today, dict) and isinstance(released, dict) and released:
        return {key: without_newer_fields(today[key], released[key]) for key in today if key in released}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(without_newer_fields, today, released))
    return today


def test_the_released_library_is_the_one_that_ran(runs, released_tree):
    released, _ = runs
    assert released["module files"]
    assert [file for file in released["module files"] if not file.startswith(f"{released_tree}/")] == []


@pytest.mark.parametrize(
    "part", ["stream", "options", "batch", "embed", "handoff", "abort", "reset", "errors", "info", "metrics", "async"]
)
def test_the_released_client_sees_what_todays_sees(runs, part):
    released, today = runs
    assert released[part] == without_newer_fields(today[part], released[part])


def test_the_released_clients_options_take_effect(runs):
    released, _ = runs
    first = {name: outputs[0] for name, outputs in released["options"].items()}
    assert len(released["options"]["sampled"]) == 2
    assert [len(position["top"]) for position in first["scored"]["logprobs"]] == [2] * 8
    assert set(first["restricted"]["token_ids"]) <= {100, 200, 300}
    assert first["greedy"]["num_cached_tokens"] > first["salted"]["num_cached_tokens"] == 0
    assert client_program.HELLO_TOKEN_ID not in first["bad word"]["token_ids"]
    assert (first["stop string"]["text"], first["stop string"]["stop_reason"]) == ("HelloH", "oH")
    assert first["stop token"]["token_ids"][2:] == [client_program.HELLO_TOKEN_ID]
    assert json.loads(first["schema"]["text"]) in ({"leg": 1}, {"leg": 2})
    assert first["choice"]["text"] in ("red", "blue")
    assert [len(vector) for vector in released["embed"]] == [4, 4]


def test_the_released_client_hands_off(runs):
    released, _ = runs
    assert released["handoff"] == {"answer": released["stream"], "handoffs": 1, "prefill_tokens": 1}
    assert (released["async"]["handed off"], released["async"]["handoffs"]) == (released["stream"], 2)


def test_the_released_client_aborts_and_gets_typed_errors(runs):
    released, _ = runs
    assert (released["abort"], released["reset"]) == (["abort", "abort"], "abort")
    assert released["errors"] == {
        "bad option": ["InvalidRequestError", "top_p"],
        "no reservation": ["NotFoundError", "request_id"],
        "bad ticket": ["InvalidRequestError", "kv_addr_info"],
    }


def test_an_engine_follows_the_stored_config_and_needs_the_key(release, engines, key):
    settings, address = tomllib.loads((release.stored_files / "engine.toml").read_text()), engines[0].address
    with Client(address, cluster_key=key) as client:
        assert (client.info.max_num_seqs, client.info.kv_tokens) == (settings["max-num-seqs"], settings["kv-tokens"])
    assert address.startswith("tcp://127.0.0.1:")
    with pytest.raises(EngineUnavailableError):
        Client(address, timeout_s=0.2)


def test_the_router_from_the_released_manual_routes(release, engines, key):
    prefill, decode = engines
    flags = "--attach", f"prefill={prefill.address}", f"decode={decode.address}", "--cluster-key", key
    flags += "--router-mode", "my_router:LongPromptsAway"
    bodies = completion(20), completion(600)
    with (
        launch("serve", "--port", 0, *flags, cwd=release.stored_files) as server,
        server.counting("prefill_tokens", "handoffs") as growth,
    ):
        answers = [server.ok(COMPLETIONS, body)["choices"][0]["token_ids"] for body in bodies]
    assert growth == {"prefill_tokens": [599, 21], "handoffs": [0, 1]}  # Only the long prompt was sent away.

    with Client(prefill.address, cluster_key=key) as client:
        options = {name: bodies[0][name] for name in ("max_tokens", "seed", "ignore_eos")}
        alone = client.generate_batch([body["prompt"] for body in bodies], cache_salt="alone", **options)
    assert answers == [output.token_ids for output in alone]


def test_the_stored_examples_are_those_of_the_released_manual(release, released_tree):
    assert [(release.stored_files / "my_router.py").read_text()] == examples(
        released_tree / "docs/routers.md", "python"
    )
    assert [(release.stored_files / "manual.toml").read_text()] == examples(released_tree / "docs/console.md", "toml")


@pytest.mark.parametrize("command", ["serve", "engine", "router"])
def test_a_stored_config_sets_every_key_of_its_release(release, released_tree, command):
    (surface,) = released_tree.glob("tests/**/public_surface.txt")
    flags = re.findall(rf"^flag {command} --(?!no-)(.+)$", surface.read_text(), re.MULTILINE)
    keys = tomllib.loads((release.stored_files / f"{command}.toml").read_text())
    assert {key.replace("_", "-").removeprefix("no-") for key in keys} == {"model", *flags} - {"config"}
