import pytest

from mylib.activations.reference import KINDS


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=["input", "output"])
def save(request):
    return request.param
