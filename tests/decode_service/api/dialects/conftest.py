"""A served tiny model whose template has tools and reasoning."""

import pytest

from tests.decode_service.api.dialects.asking import TOKENIZER
from tests.support.models import save_tiny_model
from tests.support.services import serve


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return save_tiny_model(folder, tokenizer=TOKENIZER, max_position_embeddings=20_000)


@pytest.fixture(scope="package")
def served(folder):
    # Scores are compared more finely than bfloat16 gives them.
    with serve(folder, folder, "--served-model-name", "tiny", "--dtype", "float32") as server:
        yield server
    assert "Traceback" not in server.log.read_text()
