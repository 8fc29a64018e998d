"""A multimodal checkpoint with recurrent layers, served as users start it."""

import pytest
import torch

from tests.support.families import save_case
from tests.support.logits import reference_model
from tests.support.models import TOKENS
from tests.support.services import serve

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_choices_and_a_shared_prefix_give_the_logprobs_of_transformers(ranks, tmp_path):
    folder, prefix = save_case(tmp_path / "model", "qwen3_5_text", dtype=torch.float32), [*range(30, 67)]
    reference, cached = reference_model(folder).requires_grad_(False), []
    with serve(folder, tmp_path, "--tp", ranks, "--kv-cache-memory-bytes", "2000000") as served:
        for last, choices in ((1, 3), (2, 1), (3, 2)):
            prompt = [*prefix, last, 9]
            reply = served.client.completions.create(
                model=str(folder),
                prompt=prompt,
                max_tokens=12,
                temperature=0,
                n=choices,
                logprobs=0,
                extra_body={"ignore_eos": True},
            )
            cached.append(reply.usage.prompt_tokens_details.cached_tokens)
            expected = []
            for _ in range(12):
                logprob, token = reference(torch.tensor([prompt])).logits[0, -1, : TOKENS + 1].log_softmax(0).max(0)
                prompt.append(int(token))
                expected.append(float(logprob))
            assert [one.logprobs.token_logprobs for one in reply.choices] == [
                pytest.approx(expected, abs=1e-3)
            ] * choices
        assert cached == [0, 0, len(prefix)]
        assert "recurrent states for" in served.log.read_text()
