"""Text-only models."""

import pytest
import torch
import transformers

from omni_rl import Example, Prompt
from omni_rl.models.forward.network import Network
from omni_rl.models.forward.packing import pack
from omni_rl.models.options import AutoModelOptions
from omni_rl.testing import Stock
from tests.support.packages import install_package
from tests.support.runs import lines, train
from tests.support.sums import SumsOptions

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("scaling", ["longrope", "dynamic"])
def test_scaled_rope_does_not_depend_on_the_other_rows_of_a_pass(tiny, tmp_path, scaling):
    tokenizer = tiny("qwen2_5_omni").chat.tokenizer
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}.{% endfor %}"
    )
    rope = {"rope_type": scaling, "rope_theta": 100.0, "factor": 4.0}
    if scaling == "longrope":
        rope |= {"short_factor": [1.5] * 4, "long_factor": [6.0] * 4}
        rope |= {"original_max_position_embeddings": 32}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=128 if scaling == "longrope" else 32,
        rope_parameters=rope,
        initializer_range=0.5,
        **sizes,
    )
    (stock := transformers.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    model = AutoModelOptions(path=str(tmp_path)).build()
    assert model.context_length == 32

    ids = tuple(range(40, 140))
    fitting, beyond = (Example("", Prompt(ids[:n]), Prompt(ids[:4]), (True,) * 4) for n in (28, 99))
    network = Network.load(model)
    found = network(pack(model, [fitting, beyond], network.device)).logprobs[:4]
    logits = stock(torch.tensor([ids[:28] + ids[:4]])).logits[0, 27:31]
    torch.testing.assert_close(found, logits.log_softmax(1)[range(4), ids[:4]], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_grpo_takes_steps_with_smollm2(tmp_path, monkeypatch, test_rewards):
    plugin = {"data": {"sums": "tests.support.sums:SumsOptions"}}
    install_package(monkeypatch, tmp_path, "test-sums", plugin)
    model = AutoModelOptions(path=SMOL, dtype="float32").build()
    more = ("data=sums", "data.validation_size=1", "algo.group_size=4", "optim.lr=1e-4")
    run = train(model, tmp_path / "run", f"model.path={SMOL}", "run.steps=2", *more)

    first, second = lines(run / "metrics.jsonl")
    assert first["grad_norm"] > 0 and second["kl"] > 1e-6 and second["logprob_gap"] < 1e-4
    assert "val/accuracy" in second and "val/silent_accuracy" not in second
    rollout, stock = lines(run / "rollouts.jsonl")[0], Stock(model)
    task = next(task for task in SumsOptions().build().train if task.id == rollout["task_id"])
    prompt, ids = Prompt(tuple(stock.prompt_ids(task.messages))), tuple(rollout["response_ids"])
    example = Example("", prompt, Prompt(ids), (True,) * len(ids))
    assert rollout["logprob"] == pytest.approx(stock.logprobs(example).sum().item(), abs=1e-3)
    exported = Stock(AutoModelOptions(path=str(run / "model")).build())
    assert not exported.logprobs(example).allclose(stock.logprobs(example), atol=1e-3)
