"""Which files of a model's folder hold what, in the layout of transformers."""

from collections.abc import Container
from pathlib import Path

from ekiden_engine.checkpoint.settings import read_json, read_optional, unsupported_option
from ekiden_transport.support.weight_files import INDEX_SUFFIX, NAMED_WEIGHTS, SHARD_INDEX, SINGLE_FILE, ShardIndex

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)


def named_index(folder: Path) -> str | None:
    """The shard index that config.json names in place of the usual one, if it does."""
    name = _named_weights(folder)
    return name if name and name.endswith(INDEX_SUFFIX) else None


def weight_names(folder: Path, listed: Container[str] = ()) -> list[str]:
    """The safetensors files that the model should have, whether or not they exist.

    `listed` are the files of its repository, which count as there before they are downloaded.
    """
    # The single file wins over an index that was left beside it.
    present = (name for name in (SINGLE_FILE, SHARD_INDEX) if name in listed or (folder / name).is_file())
    name = _named_weights(folder) or next(present, SINGLE_FILE)
    if not (name.endswith(INDEX_SUFFIX) and (folder / name).is_file()):
        return [name]
    return sorted(set(read_json(folder / name, ShardIndex).weight_map.values()))


def _named_weights(folder: Path) -> str | None:
    name = read_optional(folder / "config.json").get(NAMED_WEIGHTS)
    if name is None or (isinstance(name, str) and name.endswith((".safetensors", INDEX_SUFFIX)) and is_inside(name)):
        return name
    raise unsupported_option(NAMED_WEIGHTS, name)


def is_inside(name: str) -> bool:
    """Whether a path that a model's file gives stays within the model's folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts
