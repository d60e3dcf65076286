import json

import numpy as np
import pytest
import torch
import transformers

from ekiden_transport.errors import StartupError
from tests.support.engines import make_engine, random_tokens, request, run
from tests.support.models import save_random_model

POOL = {"cls": lambda h: h[0], "mean": lambda h: h.mean(0), "max": lambda h: h.amax(0), "lasttoken": lambda h: h[-1]}


def declare(folder, mode, *modules):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": mode}))
    listed = [{"type": f"sentence_transformers.models.{each}", "path": "1_Pooling"} for each in ("Pooling", *modules)]
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize(
    ("family", "mode", "is_declared"),
    [("Bert", "cls", False), ("XLMRoberta", "max", True), ("Qwen3", "lasttoken", False), ("Mistral", "mean", True)],
)
def test_vectors_match_transformers_and_have_the_same_bits_in_any_batch(tmp_path, family, mode, is_declared):
    options = {"max_position_embeddings": 400, "sliding_window": 50} | (
        {"num_key_value_heads": 6} if "ert" in family else {}
    )
    folder = save_random_model(tmp_path, family, head="Model", **options)
    if is_declared:
        declare(folder, mode)
    model, engine = (
        transformers.AutoModel.from_pretrained(folder, dtype=torch.float32),
        make_engine(folder, max_num_batched_tokens=64),
    )
    requests = [request(str(length), random_tokens(0, length), max_tokens=0) for length in (300, 1, 17, 290, 2)]
    together = run(engine, *requests)
    for each in requests:
        assert run(engine, each) == {(each.request_id, 0): (ours := together[each.request_id, 0])}
        with torch.no_grad():
            expected = POOL[mode](model(torch.tensor([each.prompt_token_ids])).last_hidden_state[0])
        expected = expected if is_declared else expected / expected.norm()
        assert np.abs(np.frombuffer(ours.embedding, "<f4") - expected.numpy()).max() < 0.005 * expected.abs().max()


def test_a_module_that_is_not_implemented_is_refused(tmp_path):
    declare(folder := save_random_model(tmp_path, "Qwen3"), "mean", "Dense")
    with pytest.raises(StartupError, match="Dense"):
        make_engine(folder)
