import pytest

from omni_rl.learners.megatron.options import MegatronLearnerOptions
from omni_rl.learners.megatron.weight_map import WeightMap
from omni_rl.models.dimensions import decoder_shape
from omni_rl.models.options import AutoModelOptions
from omni_rl.testing import FAMILIES
from tests.support import megatron_alone, megatron_shim
from tests.support.ranks import Ranks


@pytest.fixture(scope="module")
def process():
    yield (pool := Ranks(1, megatron_shim.install))
    pool.close()


def test_outside_a_cluster_it_makes_its_own_group(process, tiny):
    process.run(megatron_alone.train_without_a_group, MegatronLearnerOptions(), tiny(FAMILIES[1]))


def shapes_on_disk(model):
    """Of transformers' own thinker, with its fused experts apart as in the Hub's files."""
    shapes = {}
    for name, parameter in model.empty_module().named_parameters():
        owner, _, leaf = f"thinker.{name}".rpartition(".")
        if not owner.endswith(".experts"):
            shapes[f"{owner}.{leaf}"] = tuple(parameter.shape)
            continue
        experts, rows, columns = parameter.shape
        kinds = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert in range(experts):
            shapes |= {f"{owner}.{expert}.{k}.weight": (rows // len(kinds), columns) for k in kinds}
    return shapes


@pytest.mark.parametrize(
    ("name", "layout", "ranks", "members"),
    [
        ("qwen2.5-omni-7b", {"tensor_parallel": 4}, 8, range(4)),
        ("qwen2.5-omni-7b", {"tensor_parallel": 2, "pipeline_parallel": 2}, 4, range(4)),
        ("qwen3-omni-30b", {"expert_parallel": 8}, 32, range(8)),
    ],
)
def test_every_tensor_of_a_real_thinker_maps_to_megatron_and_back(
    process, test_data, name, layout, ranks, members
):
    model = AutoModelOptions(path=str(test_data / "qwen-metadata" / name)).build()
    options, shapes = MegatronLearnerOptions(**layout), shapes_on_disk(model)
    options.check_layout(model, ranks)
    (found,) = process.run(megatron_alone.round_trip, options, model, ranks, members, shapes)
    assert found == shapes


@pytest.mark.parametrize(
    ("engine", "local"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
        ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
        ("mlp.experts.linear_fc1.weight0", "mlp.experts.local_experts.0.linear_fc1.weight"),
        ("mlp.experts.linear_fc2.weight11", "mlp.experts.local_experts.11.linear_fc2.weight"),
    ],
)
def test_transformer_engines_names_map_as_the_plain_ones(tiny, engine, local):
    weights = WeightMap(decoder_shape(tiny(FAMILIES[1])), "thinker.", first_expert=16)
    assert weights.link(f"layers.1.{engine}") == weights.link(f"layers.1.{local}")
