"""Engines that run by themselves: shared by frontends, on other hosts, and placed by Ray."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile

import psutil
import pytest

from ekiden import Client, EngineUnavailableError
from tests.support.bodies import COMPLETIONS, assert_answers_like, completion, essence
from tests.support.processes import EKIDEN, failure_of, frozen, launch, wait_until


@contextlib.contextmanager
def in_flight(server, single, body):
    """The reply is read afterwards, and must be a single engine's."""
    with contextlib.closing(server.send(COMPLETIONS, body)) as connection:
        yield
        assert essence(json.load(connection.getresponse())) == essence(single.ok(COMPLETIONS, body))


@pytest.mark.slow
def test_two_frontends_share_engines_that_join_and_leave(tiny_chat_folder, single):
    with contextlib.ExitStack() as stack:
        engine = "engine", tiny_chat_folder, "--threads", 1, "--kv-tokens"
        old, new = (stack.enter_context(launch(*engine, size)) for size in (40000, 39000))
        assert "--quantization is for" in failure_of("serve", "--attach", old.address, "--quantization", "int8")
        ours, theirs = (stack.enter_context(launch("serve", "--port", 0, "--attach", old.address)) for _ in range(2))
        stack.enter_context(contextlib.closing(theirs.send(COMPLETIONS, completion(5, max_tokens=30000))))
        with in_flight(ours, single, completion(50, max_tokens=900)):
            wait_until(lambda: ours.engines("running") == [2])
            assert ours.ok("/admin/engines", {"address": new.address})["id"] == 1
            assert [ours.call(f"/admin/engines/{id}", method="DELETE")[0] for id in (0, 1)] == [200, 400]
            assert (ours.engines("id"), theirs.engines("running")) == ([1], [1])
            ours.ok("/admin/engines", {"address": old.address})
            theirs.process.kill()
            wait_until(lambda: ours.engines("running")[1] == ours.engines("held_blocks")[1] == 0)
        for address in (new.address, "nowhere"):
            assert ours.call("/admin/engines", {"address": address})[1]["error"]["param"] == "address"


@pytest.mark.slow
def test_a_fleet_settles_its_limits_by_its_smallest_engine_and_its_queue_by_all(tiny_chat_folder):
    with contextlib.ExitStack() as stack:
        engine = "engine", tiny_chat_folder, "--threads", 1, "--max-num-queued-reqs", 2, "--kv-tokens"
        flags = (8192,), (256,), (8192, "--tokens-only")
        large, small, bare = (stack.enter_context(launch(*engine, *each)) for each in flags)
        front = stack.enter_context(launch("serve", "--port", 0, "--attach", large.address, small.address))
        assert front.ok("/v1/models")["data"][0]["max_model_len"] == 256
        with front.counting("generation_tokens") as growth:
            choices = front.ok(COMPLETIONS, completion(1, prompt=[[5]] * 4, max_tokens=2000))["choices"]
        assert growth["generation_tokens"] == [2 * 255] * 2
        assert [each["token_ids"] for each in choices] == [choices[0]["token_ids"]] * 4
        assert front.call(COMPLETIONS, completion(1, prompt=[[5]] * 5))[0] == 400
        status, reply = front.call("/admin/engines", {"address": bare.address})
        assert (status, "has no tokenizer" in reply["error"]["message"]) == (400, True)

        with Client(bare.address, timeout_s=1) as client:
            with frozen(bare.process.pid), pytest.raises(EngineUnavailableError, match="made no progress for 2 s"):
                client.generate_batch([[5]], max_tokens=3)
            assert client.generate_batch([[5]], max_tokens=3)[0].finish_reason == "length"


@pytest.fixture
def hosts():
    """Three network namespaces on a bridge, which this process is on too. Each is (command, address, its link)."""
    name, subnet = f"ek{os.getpid() % 10**5}", f"198.18.{os.getpid() % 250}"

    def ip(line):
        subprocess.run(["ip", *line.split()], check=True)

    if not shutil.which("ip") or subprocess.run(["ip", "link", "add", name, "type", "bridge"]).returncode:
        pytest.skip("network namespaces need root and iproute2")
    with contextlib.ExitStack() as stack:
        stack.callback(ip, f"link del {name}")
        ip(f"addr add {subnet}.254/24 dev {name}")
        ip(f"link set {name} up")
        made = []
        for number in (1, 2, 3):
            ip(f"netns add {(own := f'{name}-{number}')}")
            stack.callback(ip, f"netns del {own}")
            ip(f"link add {own} master {name} up type veth peer name eth0 netns {own}")
            for line in (f"addr add {subnet}.{number}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(f"-n {own} {line}")
            runtime = stack.enter_context(tempfile.TemporaryDirectory())
            made.append(
                (["ip", "netns", "exec", own, "env", f"XDG_RUNTIME_DIR={runtime}", *EKIDEN], f"{subnet}.{number}", own)
            )
        yield made


@pytest.mark.slow
def test_three_hosts_answer_as_one_engine_and_outlive_a_cut_link(hosts, tiny_chat_folder, single, cluster_key):
    with contextlib.ExitStack() as stack:
        key, flags = ("--cluster-key", cluster_key), ("--kv-link", "tcp", "--kv-lease-timeout", 2, "--threads", 1)
        prefill, decode = (
            stack.enter_context(
                launch("engine", tiny_chat_folder, "--address", f"tcp://{host}:5000", *key, *flags, command=command)
            )
            for command, host, _ in hosts[:2]
        )
        attach = "--attach", f"prefill={prefill.address}", f"decode={decode.address}", "--stall-timeout", 3
        front = stack.enter_context(launch("serve", "--host", hosts[2][1], *attach, *key, command=hosts[2][0]))
        assert_answers_like(single, front)
        assert (list(front.engines("handoff_bytes")[1]), front.total("handoff_fallbacks")) == (["tcp"], 0)
        before = front.total("handoff_tokens")
        with in_flight(front, single, completion(12000)):
            wait_until(lambda: front.total("handoff_tokens") > before)
            subprocess.run(["ip", "link", "set", hosts[0][2], "down"], check=True)
        wait_until(lambda: "has stalled" in front.log)
        subprocess.run(["ip", "link", "set", hosts[0][2], "up"], check=True)
        wait_until(lambda: front.engines("state") == ["ready"] * 2)
        front.wait_until_idle()

        with pytest.raises(EngineUnavailableError, match="cluster key"):
            Client(decode.address)
        with Client(decode.address, cluster_key=cluster_key) as client:
            assert client.metrics().handoff_fallbacks == 1
    assert "needs --cluster-key" in failure_of("serve", "--port", 0, "--attach", decode.address)


TWO_NODES = """
import sys
from ray.cluster_utils import Cluster
cluster, sizes = Cluster(), {"num_cpus": 2, "object_store_memory": 80 << 20}
cluster.add_node(include_dashboard=False, **sizes)
node = cluster.add_node(**sizes)
try:
    print("Serving", cluster.address, flush=True)
    input()
    cluster.remove_node(node, allow_graceful=False)
    input()
finally:
    cluster.shutdown()
"""


@pytest.mark.slow
def test_a_fleet_on_two_ray_nodes_loses_one_and_finishes_its_streams(tiny_chat_folder, single):
    with launch("-c", TWO_NODES, command=[sys.executable], stdin=subprocess.PIPE) as nodes:
        flags = "--cluster", "ray", "--ray-address", nodes.address, "--prefill", 1, "--decode", 1
        with launch("serve", tiny_chat_folder, "--port", 0, *flags) as fleet, contextlib.ExitStack() as streams:
            assert essence(fleet.ok(COMPLETIONS, body := completion(100))) == essence(single.ok(COMPLETIONS, body))
            assert fleet.engines("prefill_tokens") == [99, 1]
            raylets = {psutil.Process(pid).parent().parent().pid for pid in fleet.engines("pid")}
            assert len(raylets) == 2
            fleet.ok("/admin/engines/0/role", {"role": "both"})
            for _ in range(2):
                streams.enter_context(in_flight(fleet, single, completion(20, max_tokens=2000)))
            wait_until(lambda: fleet.engines("running") == [1, 1])
            print(file=nodes.process.stdin, flush=True)
            streams.close()
            wait_until(lambda: fleet.total("restarts") == 1, 120)
            assert fleet.total("failovers") == 1


def test_ray_refuses_flags_for_what_it_chooses_itself(tiny_chat_folder):
    flags = "--port", 0, "--cluster", "ray", "--device-ids", 0
    assert "since Ray chooses" in failure_of("serve", tiny_chat_folder, *flags)


@pytest.mark.parametrize(
    ("visible", "given", "expected"), [(None, [1, 3], "1,3"), ("4,GPU-b,6", ["6", "GPU-b"], "2,1")]
)
def test_an_engine_under_ray_finds_its_own_gpus_among_all_that_it_sees(monkeypatch, visible, given, expected):
    from ekiden._launch import ray as placement

    monkeypatch.setattr(placement.os, "environ", {"CUDA_VISIBLE_DEVICES": visible})
    monkeypatch.setattr(placement.ray, "get_gpu_ids", lambda: given)
    assert placement._own_device_ids() == expected
