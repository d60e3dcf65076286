"""The usual names of a model's safetensors files, and the format of their index."""

from msgspec import Struct

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
INDEX_SUFFIX = ".safetensors.index.json"
NAMED_WEIGHTS = "transformers_weights"  # The key by which config.json may name another file or index.


class ShardIndex(Struct):
    """The file that says which shard holds each tensor."""

    weight_map: dict[str, str]
