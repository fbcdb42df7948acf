import pytest

from mylib._core.operator import OPERATORS
from tests.contract import all_cases, calls

CASES = all_cases()


def pytest_collection_modifyitems(items):
    def applies(item):
        case = CASES.get(getattr(item, "callspec", None) and item.callspec.params.get("operator"))
        if case and not case.differentiable and item.get_closest_marker("gradient"):
            return False
        return not (case and item.originalname in case.exempt)

    items[:] = filter(applies, items)


@pytest.fixture(params=sorted(OPERATORS))
def operator(request, monkeypatch):
    if request.param in CASES and not CASES[request.param].differentiable:
        monkeypatch.setattr(calls, "WITH_GRADIENTS", False)
    return OPERATORS[request.param]


@pytest.fixture
def case(operator):
    return CASES[operator.name]
