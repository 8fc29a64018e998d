import pytest

from tests.releases.promises import FOLDERS


@pytest.fixture(scope="module", params=FOLDERS, ids=lambda folder: folder.name)
def release(request):
    return request.param
