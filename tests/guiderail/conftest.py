import pytest

from tests.support.models import save_tiny_model
from tests.support.services import serve


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    with serve(save_tiny_model(folder, max_position_embeddings=1024), folder) as server:
        yield server
