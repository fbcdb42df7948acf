import pytest

from mylib._dispatch import OPERATORS
from tests.contract import all_cases

CASES = all_cases()


def pytest_collection_modifyitems(items):
    def applies(item):
        name = getattr(item, "callspec", None) and item.callspec.params.get("operator")
        return not (name in CASES and item.originalname in CASES[name].exempt)

    items[:] = filter(applies, items)


@pytest.fixture(params=sorted(OPERATORS))
def operator(request):
    return OPERATORS[request.param]


@pytest.fixture
def case(operator):
    return CASES[operator.name]
