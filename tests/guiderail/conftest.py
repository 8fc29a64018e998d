import pytest

from tests.support.mock_server import mock_server
from tests.support.models import save_tiny_model
from tests.support.services import serve


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    with serve(save_tiny_model(folder, max_position_embeddings=1024), folder) as server:
        yield server


@pytest.fixture
def mock(monkeypatch, tmp_path):
    """A mock server that the commands reach by default, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    with mock_server() as server:
        monkeypatch.setenv("GUIDERAIL_URL", server.url)
        yield server


@pytest.fixture
def addressed(served, monkeypatch, tmp_path):
    """Make the commands reach the served model by default, from an empty folder."""
    monkeypatch.setenv("GUIDERAIL_URL", served.url)
    monkeypatch.setenv("GUIDERAIL_REGISTRY_URL", served.registry_url)
    monkeypatch.chdir(tmp_path)
