"""Engines on random weights of real models' shapes, with no files."""

import json
import tempfile
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ekiden_engine.backends.ops import Ops
from ekiden_engine.config import EngineConfig
from ekiden_engine.engine import Engine
from ekiden_engine.models.config import read_model_config
from ekiden_engine.models.weights import Checkpoint
from ekiden_engine.startup import Source, load_engine
from ekiden_transport.keys import Keyring, Scope
from ekiden_transport.messages import Outputs, SamplingParams, Submit, TokenLogprobs

Shape = dict[str, Any]


def llama(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, vocab: int = 128256) -> Shape:
    return {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": 131072,
    }


SHAPES = {"1B": llama(2048, 8192, 16, 32, 8), "8B": llama(4096, 14336, 32, 32, 8), "70B": llama(8192, 28672, 80, 64, 8)}


class RandomCheckpoint(Checkpoint):
    """Each tensor depends on its name alone, so two engines get the same weights."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def read(self, name: str, *shape: int) -> Tensor:
        torch.manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        return tensor.uniform_(0.5, 1.5) if len(shape) == 1 else tensor.normal_(std=shape[1] ** -0.5)

    def has(self, name: str) -> bool:
        return False

    def contents(self) -> list[tuple[str, bytes]]:
        return []


class _NoPeers:
    def __init__(self) -> None:
        self.keys: Keyring = {}
        self.addresses: dict[Scope, str] = {}

    def send(self, peer: object, message: object) -> None:
        raise AssertionError("this engine has no peers")


def random_engine(shape: Shape, ops: Ops, checkpoint: RandomCheckpoint, **options: Any) -> Engine:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(shape))
        model = read_model_config(Path(folder))
    return load_engine(
        EngineConfig(model="random", kv_link="tcp", **options), [Source(model, checkpoint)], _NoPeers(), ops
    )


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)


def request(name: str, length: int, vocab_size: int, **sampling: Any) -> Submit:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return Submit(name, torch.randint(vocab_size, (length,), generator=generator).tolist(), SamplingParams(**sampling))


def run(engine: Engine, *requests: Submit) -> dict[tuple[str, int], Answer]:
    answers: defaultdict[tuple[str, int], Answer] = defaultdict(Answer)

    def collect(outputs: Outputs) -> None:
        assert not outputs.failures, outputs.failures[0].message
        for output in outputs.tokens:
            answer = answers[output.request_id, output.choice]
            answer.token_ids += output.token_ids
            answer.logprobs += output.logprobs or []
            answer.prompt_logprobs += output.prompt_logprobs or []

    engine.on_outputs = collect
    for each in requests:
        engine.add(each)
    while engine.step():
        pass
    return dict(answers)
