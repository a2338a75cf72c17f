import pytest
import torch

from omni_rl.core.errors import UserError
from omni_rl.models.weights.tensor_files import write_shard
from omni_rl.samplers.vllm_options import reserved_rank


def test_a_whole_weight_among_the_adapters_is_refused(tiny, tmp_path):
    model, name = tiny("qwen2_5_omni"), "thinker.model.norm.weight"
    assert name in model.files
    write_shard(tmp_path / "adapter_model.safetensors", {f"base_model.model.{name}": torch.ones(1)})
    (tmp_path / "adapter_config.json").write_text('{"r": 8}')
    with pytest.raises(UserError, match="which vLLM would ignore"):
        reserved_rank(model, tmp_path)
