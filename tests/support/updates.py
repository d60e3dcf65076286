"""Versions of a model's weights, and the calls that change an engine in the test's own process."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from ekiden_engine.backends.reference import ReferenceOps
from ekiden_engine.checkpoint.config import read_model_config
from ekiden_engine.checkpoint.dummy import DummyCheckpoint
from ekiden_engine.checkpoint.files import read_weight_type
from ekiden_engine.config import EngineConfig
from ekiden_engine.loading import Source, load_served
from ekiden_engine.models.ranks import Ranks
from ekiden_transport.protocol.messages import LoadAdapter, Snapshot, UpdateWeights


class _Seeded(DummyCheckpoint):
    def __init__(self, dtype, seed):
        super().__init__(dtype)
        self.seed, self.tensors = seed, {}

    def _load(self, name, shape):
        seed = 0 if name.endswith("layer_scalar") else self.seed  # Training leaves those as they are.
        self.tensors[name] = super()._load(f"{seed}/{name}", shape)
        return self.tensors[name].clone()


def save_version(folder, files, seed):
    """A model with these JSON files, by name, and with random values in just the tensors that an engine reads."""
    folder.mkdir(parents=True)
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    checkpoint = _Seeded(getattr(torch, read_weight_type(folder)), seed)
    config = EngineConfig(model="", max_model_len=16)
    load_served(config, Source(read_model_config(folder), checkpoint), ReferenceOps(), Ranks())
    save_file(checkpoint.tensors, folder / "model.safetensors")
    return folder


def save_edited(source, folder, edit):
    """A copy of a model, after `edit` has changed its dictionary of tensors."""
    shutil.copytree(source, folder)
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def as_snapshot(folder, digest="0"):
    """A folder that the test will not change."""
    return Snapshot(digest, str(folder))


def wait_for_job(engine):
    """Let the engine's other thread finish, so that the number of steps does not depend on its speed."""
    if engine.updates._job is not None:
        engine.updates._job.exception()


def call(engine, message, client=""):
    """Step the engine until it has answered, and return the reply's value or raise its error."""
    replies = []
    engine.updates.add(message, client, replies.append)
    while not replies:
        wait_for_job(engine)
        engine.step()
    if replies[0].failure is not None:
        raise replies[0].failure.to_error()
    return replies[0].value


def update(engine, folder):
    return call(engine, UpdateWeights(0, as_snapshot(folder)))


def load_adapter(engine, folder, digest, client=""):
    call(engine, LoadAdapter(0, as_snapshot(folder, digest)), client)
    return digest
