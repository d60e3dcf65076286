"""Starts an engine from its config: the quick checks first, and only then the slow imports and the loading."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ekiden_engine.checkpoint.config import ModelConfig
from ekiden_engine.checkpoint.files import find_local_model
from ekiden_engine.config import EngineConfig
from ekiden_engine.engine import Engine
from ekiden_engine.grammar import Grammars
from ekiden_engine.group.leader import Group
from ekiden_engine.inspection import check_host_memory
from ekiden_engine.phases import timed_phase
from ekiden_engine.served_files import read_served_config, read_served_tokenizer
from ekiden_engine.speculation.draft_model import locate_draft_model
from ekiden_engine.tiers.tier import open_tiers
from ekiden_transport.kv.peers import Peers

if TYPE_CHECKING:
    from ekiden_engine.backends.ops import Ops

logger = logging.getLogger(__name__)


def create_engine(
    config: EngineConfig, folder: Path, peers: Peers, ops: "Ops | None" = None, engines_on_host: int = 1
) -> Engine:
    """A warm engine for the model in `folder`, which may also be a GGUF file.

    `config` comes from `assign_devices`. `ops` replaces the backend that it would choose.
    """
    model_config = read_served_config(config, folder)
    config.context_len(model_config)  # Refuses a bad --max-model-len.
    draft_folder = locate_draft_model(config, folder)
    folders = [folder] if draft_folder is None else [folder, draft_folder]
    if config.device != "cuda":
        found = [find_local_model(each) for each in folders]
        if config.weights_snapshot is not None:
            snapshot = find_local_model(Path(config.weights_snapshot))
            found[0] = replace(found[0], weight_bytes=snapshot.weight_bytes, lacking=snapshot.lacking)
        check_host_memory(config, found, engines_on_host)
    config.check_ranks(model_config)

    tiers = open_tiers(config)
    group = Group(config, folder) if config.tensor_parallel_size > 1 else None
    with timed_phase("Imported the compute libraries"):
        from ekiden_engine.assembly import load_engine
        from ekiden_engine.loading import open_backend, open_served_source, open_source

        ops = ops or open_backend(config)
    tokenizer_files = read_served_tokenizer(config, folder)
    has_tokenizer = "tokenizer.json" in tokenizer_files
    grammars = _open_grammars(model_config, tokenizer_files) if has_tokenizer else None
    if not config.reads_weights and config.weights_snapshot is None:
        logger.warning("The weights are random, so the answers mean nothing")
    sources = [open_served_source(config, folder, model_config), *(open_source(config, each) for each in folders[1:])]
    return load_engine(config, sources, peers, ops, engines_on_host, grammars, group, has_tokenizer, tiers)


def _open_grammars(model: ModelConfig, tokenizer_files: dict[str, bytes]) -> Grammars | None:
    """None unless the model generates, and has an end token."""
    if not model.eos_token_ids or model.pooling:
        return None
    return Grammars(tokenizer_files, model.vocab_size, model.eos_token_ids)
