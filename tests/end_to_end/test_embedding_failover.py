"""Embeddings whose engine dies under them."""

from tests.support.kills import call_through_a_kill
from tests.support.models import PROSE


def test_a_batch_of_embeddings_survives_the_kill_of_its_engine(server):
    body = {"input": [PROSE[start : start + 40 + start // 10] for start in range(0, 2400, 100)]}
    expected = server.ok("/v1/embeddings", body)
    assert call_through_a_kill(server, 1, "/v1/embeddings", body) == expected
