import pytest

from tests.migrations.programs import deployed, extract_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    extract_release(folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.fixture
async def deployment(release, tmp_path):
    async with deployed(release, tmp_path) as deployment:
        yield deployment
