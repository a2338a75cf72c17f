import asyncio
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import omni_rl
from omni_rl.cli.main import main
from omni_rl.cluster.calls import WorkerError
from omni_rl.cluster.local import LocalClusterOptions
from omni_rl.config import compose
from omni_rl.core.errors import PreflightError, UserError
from omni_rl.core.types import SamplingParams, turn_example
from omni_rl.models.options import AutoModelOptions
from omni_rl.samplers.vllm_options import (
    VllmSamplerOptions,
    engine_argument_names,
    engine_environment,
)
from omni_rl.testing import FAMILIES, SamplerContract, Stock, conversations
from omni_rl.testing.cases import ask, clip, image, randomise, video
from tests.support.audio_lms import chosen
from tests.support.probes import IdleUpdates, NoExtractor
from tests.support.processes import marked
from tests.support.runs import lines, train, words
from tests.support.shrunk import shrink
from tests.support.vllm_contract import VllmContract

pytestmark = [pytest.mark.usefixtures("mark"), pytest.mark.timeout(600)]


def start(model, **options):
    return closing(LocalClusterOptions().build_sampler(VllmSamplerOptions(**options), model))


def open_folder(folder, **options):
    return AutoModelOptions(path=str(folder), dtype="float32", **options).build()


def sample(sampler, model, prompts):
    async def together():
        requests = (sampler.sample(model.render(p), SamplingParams(8, seed=3)) for p in prompts)
        return await asyncio.gather(*requests)

    return asyncio.run(together())


@torch.no_grad()
def gap(stock, turns):
    return max(
        np.abs(stock.logprobs(turn_example(t, "")).numpy() - t.logprobs).max() for t in turns
    )


class TestVllm(VllmContract):
    @pytest.fixture(scope="class", params=FAMILIES)
    @classmethod
    def model(cls, request, tiny):
        return tiny(request.param)

    @pytest.fixture(scope="class")
    @classmethod
    def sampler(cls, model):
        with start(model, context_length=cls.context_length) as sampler:
            yield sampler


class TestAudioLM(SamplerContract):
    test_pictures = None

    @pytest.fixture(
        scope="class", params=chosen("qwen3_asr", "qwen2_audio", "audioflamingo3", "glmasr")
    )
    @classmethod
    def model(cls, request, tiny):
        return tiny(request.param)

    @pytest.fixture(scope="class")
    @classmethod
    def sampler(cls, model):
        with start(model, context_length=2048) as sampler:
            yield sampler

    def test_a_clip_alone_whether_very_short_or_long(self, model, sampler, stock):
        for seconds in (0.61, min(31.005, model.max_seconds)):
            assert gap(stock, sample(sampler, model, [ask(clip(seconds, 9), "?")])) < 2e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_the_real_configs_and_tokenizers(family, test_data, tmp_path):
    """With a clip beyond Whisper's 30 s, unequal clips, and another frame rate."""
    model = open_folder(shrink(test_data, family, tmp_path / "model", head=32), video_fps=1)
    stock = Stock(model)
    prompts = [
        ask(clip(35.005, 1), "What do you hear?"),
        ask(clip(1.5, 2), "or", clip(2.25, 3), "?"),
        ask(clip(1.5, 4), image(70, 150), "?"),
        ask(video(4), "What happens?"),
    ]
    with start(model, context_length=2048) as sampler:
        sampler.load_weights(stock.weights().items(), 1)
        # Tight enough to see one clip's end changed by its neighbour.
        assert gap(stock, sample(sampler, model, prompts)) < 2e-5


def test_a_weight_update_that_does_nothing_fails_the_preflight(tiny, tmp_path, test_rewards):
    options = compose("train", words(tiny("qwen2_5_omni"), tmp_path, "sampler=vllm", "run.steps=1"))
    with pytest.raises(PreflightError):
        omni_rl.train(options.model_copy(update={"sampler": IdleUpdates(**dict(options.sampler))}))


def test_qwen2_5_clips_are_not_padded_by_vllm(tiny):
    model = tiny("qwen2_5_omni")
    prompts = [ask(clip(1.005, 1), "?"), ask(clip(0.5, 2), "or", clip(2.25, 3), "?")]
    with closing(LocalClusterOptions().build_sampler(NoExtractor(), model)) as sampler:
        assert gap(Stock(model), sample(sampler, model, prompts)) < 2e-5


def write_tied_text_model(folder, tiny):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copy(tiny("qwen2_5_omni").folder / name, folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 384}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen2Config(tie_word_embeddings=True, **sizes, **heads)
    transformers.Qwen2ForCausalLM(config).save_pretrained(folder)
    randomise(folder)


def test_a_head_of_its_own_is_used_though_the_config_ties_it(tiny, tmp_path):
    write_tied_text_model(tmp_path, tiny)
    tensors = load_file(file := tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    save_file(tensors, file, {"format": "pt"})
    model, options = open_folder(tmp_path), VllmSamplerOptions().for_training()
    reference = transformers.Qwen2ForCausalLM.from_pretrained(tmp_path, tie_word_embeddings=False)
    with closing(LocalClusterOptions().build_sampler(options, model)) as sampler:
        sampler.load_weights(tensors.items(), 1)
        (turn,) = sample(sampler, model, [ask("Which?")])
    logits = reference(torch.tensor([turn.prompt.ids + turn.ids])).logits[0, len(turn.prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(len(turn.ids)), turn.ids]
    np.testing.assert_allclose(turn.logprobs, expected.detach(), 0, 1e-4)


def test_a_text_model_with_a_tied_head_is_updated_and_its_death_is_reported(tiny, tmp_path, mark):
    write_tied_text_model(tmp_path, tiny)
    model = open_folder(tmp_path)
    stock, prompts = Stock(model), conversations(model).values()
    options = VllmSamplerOptions().for_training()
    with closing(LocalClusterOptions().build_sampler(options, model)) as sampler:
        sampler.load_weights(stock.weights().items(), 0)
        before = sample(sampler, model, prompts)
        stock.weights()["model.embed_tokens.weight"].mul_(1.5)
        sampler.load_weights(stock.weights().items(), 1)
        assert gap(stock, sample(sampler, model, prompts)) < 1e-4 < 0.1 < gap(stock, before)
        (child,) = (p for p in marked(mark) if "omni_rl.cluster.process" in p.cmdline())
        child.kill()
        with pytest.raises(WorkerError, match=r"sampler's process died \(SIGKILL\)"):
            sample(sampler, model, prompts)


def test_vllm_reads_the_variables_that_only_a_gpu_needs(monkeypatch):
    """By its own parser, which passes over a name that it does not know."""
    source = Path(importlib.util.find_spec("vllm").origin).with_name("envs.py")
    readers = runpy.run_path(str(source))["environment_variables"]
    ours = engine_environment(rank=5, data_parallel=2)
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    assert {name for name in ours if name.startswith("VLLM_")} <= readers.keys()
    assert not [name for name in readers if "ALLREDUCE_USE" in name and readers[name]()]
    assert readers["VLLM_USE_V2_MODEL_RUNNER"]() is False


def test_the_engines_arguments_are_known_without_importing_it():
    script = (
        "import dataclasses, vllm; print(*(f.name for f in dataclasses.fields(vllm.EngineArgs)))"
    )
    settings = os.environ | engine_environment(0, 1)
    output = subprocess.check_output([sys.executable, "-c", script], env=settings, text=True)
    assert engine_argument_names() == output.splitlines()[-1].split()


def train_adapter(model, folder, *more):
    train(model, folder, "learner.lora.rank=4", "optim.lr=1e-2", "optim.warmup_steps=0", *more)
    (checkpoint,) = (folder / "checkpoints").glob("step_*")
    assert main(["export", f"checkpoint={checkpoint}", f"to={folder}/adapter", "adapter=true"]) == 0
    return folder / "adapter"


def test_an_exported_adapter_takes_effect(tiny, tmp_path, test_rewards):
    base = tiny("qwen2_5_omni")
    adapter = train_adapter(base, tmp_path, "run.steps=2")
    with start(base, adapter=adapter) as sampler:
        turns = sample(sampler, base, conversations(base).values())
    assert gap(Stock(open_folder(tmp_path / "model")), turns) < 1e-4 < 0.1 < gap(Stock(base), turns)


def test_a_mixtures_adapters_are_merged_for_vllm_under_the_local_cluster(
    tiny, tmp_path, test_rewards
):
    base = tiny("qwen3_omni_moe")
    adapter = train_adapter(
        base, tmp_path, "run.steps=3", "sampler=vllm", "learner.lora.audio=true"
    )
    steps = lines(tmp_path / "metrics.jsonl")
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert steps[-1]["kl"] > 1e-3  # the policy has moved, so the sampler must have too
    with pytest.raises(UserError, match="does not take a mixture of experts"):
        start(base, adapter=adapter)


def test_an_adapter_that_vllm_would_ignore_is_refused(tiny, tmp_path, test_rewards):
    base = tiny("qwen2_5_omni")
    adapter = train_adapter(base, tmp_path, "run.steps=1", "learner.lora.audio=true")
    with pytest.raises(UserError, match=r"holds thinker\.audio_tower\..*would ignore"):
        start(base, adapter=adapter)
    with pytest.raises(UserError, match=r"holds audio_tower\..*would ignore"):
        start(base, adapter=adapter / "thinker")
