import pytest

from omni_rl.testing import FAMILIES, Stock


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module")
def stock(model):
    return Stock(model)
