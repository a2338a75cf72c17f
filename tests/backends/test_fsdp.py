from functools import partial

import pytest

from omni_rl.learners.options import TorchLearnerOptions
from omni_rl.testing import FAMILIES, LearnerContract
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def ranks():
    yield (pool := Ranks(2))
    pool.close()


class TestTwoRanks(LearnerContract):
    @pytest.fixture(scope="class", params=FAMILIES)
    @classmethod
    def model(cls, request, tiny):
        return tiny(request.param)

    @pytest.fixture(scope="class")
    @classmethod
    def build(cls, ranks):
        return partial(ranks.learner, TorchLearnerOptions())
