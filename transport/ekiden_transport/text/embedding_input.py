"""What a sentence-transformers model does to a text before it is tokenized. It travels with the tokenizer's files."""

import msgspec

EMBEDDING_INPUT_FILE = "ekiden_embedding_input.json"


class EmbeddingInput(msgspec.Struct, frozen=True):
    """The model's default prompt, which goes before each text, and whether texts are put in lower case."""

    prompt: str = ""
    lowercases: bool = False


def read_embedding_input(files: dict[str, bytes]) -> EmbeddingInput | None:
    """None for a model that has no such pipeline."""
    data = files.get(EMBEDDING_INPUT_FILE)
    return None if data is None else msgspec.json.decode(data, type=EmbeddingInput)
