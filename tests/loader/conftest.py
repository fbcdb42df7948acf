import pytest

from tests.loader.install import Install


@pytest.fixture(scope="session")
def _built(tmp_path_factory):
    made = Install(tmp_path_factory.mktemp("built"))
    assert made.probe().answer == 1
    return made


@pytest.fixture
def warm(install, _built):
    """An install whose cache is a copy of another's, made at another path and another time."""
    install.copy_cache_of(_built)
    return install
