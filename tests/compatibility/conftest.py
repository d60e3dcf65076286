import pytest

from tests.support.models import save_random_model


@pytest.fixture(scope="session")
def tiny_embedding_folder(tmp_path_factory):
    """A random encoder. It has no tokenizer, so its inputs are token ids."""
    folder = tmp_path_factory.mktemp("tiny-embedding")
    return save_random_model(folder, "Bert", head="Model", max_position_embeddings=64, num_key_value_heads=6)
