"""The manual's recipe for upgrading Ekiden itself, run as it is written but for its ports and paths."""

import contextlib
import json
import os
import subprocess

import pytest

from tests.support.load import steady_load
from tests.support.manual import examples
from tests.support.nginx import LOCATION, needs_nginx, nginx_before
from tests.support.processes import frozen, serve, wait_until
from tests.support.released import RELEASES

BODIES = [{"prompt": f"Leg {seed}", "seed": seed, "max_tokens": 12, "ignore_eos": True} for seed in range(3)]
STREAM = {"prompt": "Pass the sash", "temperature": 0, "max_tokens": 40, "ignore_eos": True}


def text_of(reply):
    return reply["choices"][0]["text"]


def as_here(text, old, new, folder):
    places = {
        "127.0.0.1:8000": old.address.removeprefix("http://"),
        "127.0.0.1:8001": new.address.removeprefix("http://"),
        "/etc/nginx/": f"{folder}/",
        "/run/": f"{folder}/",
    }
    for written, here in places.items():
        text = text.replace(written, here)
    return text


@needs_nginx
@pytest.mark.parametrize("release", [None, pytest.param(RELEASES[-1], marks=pytest.mark.slow)], ids=["same", "last"])
def test_an_upgrade_behind_nginx_fails_no_request(release, single, tiny_chat_folder, tmp_path):
    environment = os.environ | {"no_proxy": "*"}
    if release is not None:
        release.skip_unless_in_clone()
        release.extract(tmp_path / "old")
        environment["PYTHONPATH"] = os.pathsep.join(str(tmp_path / "old" / each) for each in release.source_folders)
    (upstream,), (recipe,) = examples("docs/upgrades.md", "nginx"), examples("docs/upgrades.md", "bash")
    flags = "--threads", 1, "--served-model-name", "old"
    with contextlib.ExitStack() as stack:
        old, new = stack.enter_context(serve(tiny_chat_folder, *flags, env=environment)), single
        (tmp_path / "conf.d").mkdir()
        (tmp_path / "conf.d/ekiden.conf").write_text(as_here(upstream, old, new, tmp_path))
        answers = [{text_of(each.ok("/v1/completions", body)) for each in (old, new)} for body in BODIES]
        whole, served_by_new = text_of(old.ok("/v1/completions", STREAM)), new.total("steps")
        proxy = stack.enter_context(nginx_before(old, tmp_path, LOCATION.replace("127.0.0.1:8000", "ekiden")))
        script = as_here(recipe, old, new, tmp_path).replace("nginx -s", f"{proxy.command} -s")
        with steady_load(proxy, BODIES) as load:
            load.wait_for(6)
            with frozen(old.engines("pid")[0]):  # So that a stream is certainly open across the reload.
                connection = stack.enter_context(
                    contextlib.closing(proxy.send("/v1/completions", STREAM | {"stream": True}))
                )
                stream = connection.getresponse()
                environment["OLD_PID"] = str(old.process.pid)
                upgrade = stack.enter_context(subprocess.Popen(["bash", "-c", script], env=environment))
                wait_until(lambda: proxy.ok("/v1/models")["data"][0]["id"] != "old")
                assert upgrade.poll() is None
            *events, done, _ = stream.read().decode().lstrip().split("\n\n")
            assert (upgrade.wait(60), old.process.wait(60)) == (0, 0)
            load.wait_for(6)
    assert ("".join(text_of(json.loads(each[6:])) for each in events), done) == (whole, "data: [DONE]")
    assert all(text_of(reply) in answers[index] for index, reply in load.replies)
    assert new.total("steps") > served_by_new
