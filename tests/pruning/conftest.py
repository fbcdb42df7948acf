import pytest


@pytest.fixture(autouse=True)
def _one_thread(set_threads):
    """These models are small, and threads that wait for a busy core slow them many times over."""
    set_threads(1)
