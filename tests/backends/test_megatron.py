from functools import partial

import pytest

from omni_rl.learners.megatron.options import MegatronLearnerOptions
from omni_rl.testing import FAMILIES, LearnerContract
from tests.support import megatron_shim
from tests.support.ranks import Ranks

DENSE, MOE = FAMILIES
SMALL_PASSES = {"micro_batch_tokens": 150, "activation_checkpointing": True}
# name: (family, model.freeze, learner options). Every case has two ranks.
LAYOUTS = {
    "dense TP=2": (DENSE, (), {"tensor_parallel": 2}),
    "dense PP=2": (DENSE, (), {"pipeline_parallel": 2, **SMALL_PASSES}),
    "dense DP=2": (DENSE, (), {}),
    "MoE EP=2": (MOE, (), {"expert_parallel": 2, **SMALL_PASSES}),
    "MoE TP=2 SP": (MOE, (), {"tensor_parallel": 2}),
}


@pytest.fixture(scope="module")
def ranks():
    yield (pool := Ranks(2, megatron_shim.install))
    pool.close()


class TestLayouts(LearnerContract):
    @pytest.fixture(scope="class", params=LAYOUTS)
    @classmethod
    def layout(cls, request):
        return LAYOUTS[request.param]

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, layout, tiny):
        return tiny(layout[0], freeze=layout[1])

    @pytest.fixture(scope="class")
    @classmethod
    def build(cls, layout, ranks):
        return partial(ranks.learner, MegatronLearnerOptions(**layout[2]))
