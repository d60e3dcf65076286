"""Real `ekiden` processes on the Triton backend, with stand-ins for the driver, the GPUs and CuPy."""

import json

import psutil
import pytest

from gpu_checks.shapes import llama
from tests.support.driver import with_driver, with_simulated_gpus
from tests.support.gpu import only_without_gpu
from tests.support.processes import failure_of, serve, wait_until

pytestmark = only_without_gpu

SMALL = "--load-format", "dummy", "--max-num-seqs", 1, "--max-model-len", 48, "--max-num-batched-tokens", 48
BODY = {"token_ids": list(range(35)), "sampling_params": {"max_tokens": 2, "seed": 1, "logprobs": 1}}


@pytest.fixture(scope="module")
def config_folder(tmp_path_factory):
    """Nothing but a config: no weights, and no tokenizer."""
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(llama(64, 96, 1, 2, 2, vocab=64)))
    return folder


def generate(server):
    return server.ok("/inference/v1/generate", BODY)["choices"]


def fallbacks_of(server):
    return [config["fingerprint"]["gpu_fallbacks"] for config in server.engines("config")]


def test_a_fleet_restarts_past_an_illegal_access_hands_off_by_ipc_and_replaces_an_engine(config_folder, fake_driver):
    env = with_simulated_gpus(fake_driver, CRASHING_GPU="1", CHECKS="multiply")
    flags = "--prefill", 1, "--decode", 1, "--kv-tokens", 96
    with serve(config_folder, *SMALL, *flags, env=env) as fleet:
        expected = generate(fleet)
        assert fallbacks_of(fleet) == ["no-tile-64x128"] * 2
        assert list(fleet.engines("handoff_bytes")[1]) == ["cuda-ipc"]
        psutil.Process(fleet.engines("pid")[1]).kill()
        wait_until(lambda: fleet.total("restarts"))
        assert generate(fleet) == expected
        assert (fleet.engines("handoffs")[1], fleet.total("handoff_fallbacks")) == (1, 0)
        # The replacement was given the fallback, and did not have to find it again.
        assert fleet.log.count("engine 1 again with --gpu-fallbacks no-tile-64x128: on GPU 1 (fake), the kernel") == 1
        assert "engine 0 again with --gpu-fallbacks no-tile-64x128, to pair" in fleet.log
        assert "KV link from engine 0 to 1: cuda-ipc" in fleet.log
        assert "Traceback" not in fleet.log


@pytest.mark.slow
def test_ranks_take_the_fallback_and_the_pool_that_the_weakest_needs(config_folder, fake_driver):
    # The engine keeps 1,536 MiB spare, and a rank's token has 128 bytes of KV.
    env = with_simulated_gpus(fake_driver, CRASHING_GPU="1", CHECKS="multiply", FREE_MIB="8192,1537")
    flags = "--tensor-parallel-size", 2, "--max-num-seqs", 256, "--max-num-batched-tokens", 4
    with serve(config_folder, *SMALL, *flags, env=env) as server:
        assert fallbacks_of(server) == ["no-tile-64x128"]
        assert server.engines("config")[0]["kv_tokens"] == (1 << 20) // 128
        assert "rank 1: on GPU 1" in server.log
        assert len(server.ok("/inference/v1/generate", BODY | {"token_ids": [1, 2]})["choices"][0]["token_ids"]) == 2


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_ranks_give_the_same_answer_when_one_cannot_capture_and_all_go_without_graphs(config_folder, fake_driver):
    flags = "--tensor-parallel-size", 2, "--max-num-batched-tokens", 64  # With room for a graph of a prefill.
    body = BODY | {"sampling_params": BODY["sampling_params"] | {"max_tokens": 4}}
    answers = []
    for faults, expected in (({}, "none"), ({"UNCAPTURING_GPU": "1"}, "no-graphs")):
        env = with_simulated_gpus(fake_driver, CHECKS="add_parts", **faults)
        with serve(config_folder, *SMALL, *flags, env=env) as server:
            assert fallbacks_of(server) == [expected]
            answers.append(server.ok("/inference/v1/generate", body)["choices"])
            assert ("rank 1: operation not permitted" in server.log) == bool(faults)
    assert answers[0] == answers[1]


def test_the_preflight_comes_before_the_model_is_looked_for(fake_driver):
    line = failure_of(
        "serve", "/no/such/model", "--port", 0, "--device", "cuda", env=with_driver(fake_driver, "13000 0 75")
    )
    assert "--device cuda: GPU 0 (Fake sm_75) has compute capability 7.5" in line


def test_auto_serves_a_config_alone_on_the_cpu_of_a_host_with_an_old_card(config_folder, fake_driver):
    with serve(config_folder, *SMALL, "--engines", 1, env=with_driver(fake_driver, "13000 0 75")) as server:
        assert len(generate(server)[0]["token_ids"]) == 2
        assert server.log.count("Using the CPU, because GPU 0 (Fake sm_75) has compute capability 7.5") == 1
        assert "The weights are random" in server.log
