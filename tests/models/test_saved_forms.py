"""Models as other trainers save them."""

import json
import shutil

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from omni_rl import UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.engine.dataset.loader import TokenizedSplit
from omni_rl.models.options import AutoModelOptions
from omni_rl.models.weights.tensor_files import TensorFiles
from omni_rl.testing import FAMILIES
from tests.support.runs import assert_same_run, lines, logs, train

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("test_rewards")]
STEP = ("run.steps=1", "data.validation_size=0", "algo.kl_coef=0")
HEAD = "thinker.lm_head.weight"


def opened(folder):
    return AutoModelOptions(path=str(folder), dtype="float32").build()


def edit_json(path, edit):
    edit(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_thinker_alone_trains_as_the_whole_model_does(tiny, tmp_path, family):
    whole = tiny(family)
    whole.network_class.from_pretrained(whole.folder).save_pretrained(tmp_path / "thinker")
    for pattern in ("tokenizer*", "chat_template*", "preprocessor*"):
        for file in whole.folder.glob(pattern):
            shutil.copy(file, tmp_path / "thinker")
    thinker = opened(tmp_path / "thinker")
    runs = [train(model, tmp_path / name, *STEP) for name, model in (("a", whole), ("b", thinker))]
    assert logs(runs[0]) == logs(runs[1])
    weights = (whole.network_class.from_pretrained(run / "model").state_dict() for run in runs)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(UserError, match=r"sampler=vllm cannot run .* Use sampler=torch\.$"):
        thinker.require_backend("sampler", "vllm")


@pytest.mark.parametrize(
    ("on_thinker", "settings"),
    [(False, {}), (True, {"use_rslora": True, "modules_to_save": ["lm_head"]})],
)
def test_an_adapter_is_its_base_model_as_peft_merges_it(tiny, tmp_path, on_thinker, settings):
    base = tiny("qwen2_5_omni")
    kind = base.network_class if on_thinker else transformers.Qwen2_5OmniForConditionalGeneration
    layers = r"(thinker\.)?model\..*\.q_proj"
    lora = LoraConfig(r=4, target_modules=layers, init_lora_weights=False, **settings)
    adapted = get_peft_model(kind.from_pretrained(str(base.folder)), lora)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data *= 2
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged = adapted.merge_and_unload()
    expected = (merged if on_thinker else merged.thinker).state_dict()
    model = opened(tmp_path / "adapter")
    torch.testing.assert_close(model.load_module().state_dict(), expected)
    assert not torch.equal(
        expected["model.layers.0.self_attn.q_proj.weight"],
        base.files["thinker.model.layers.0.self_attn.q_proj.weight"],
    )
    if not on_thinker:
        direct = train(model, tmp_path / "a", *STEP, f"model.path={tmp_path / 'adapter'}")
        assert_same_run(direct, train(model, tmp_path / "b", *STEP))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "with use_dora. Merge it"),
        ({"peft_type": "IA3"}, "peft_type=IA3"),
        ({"base_model_name_or_path": "/moved"}, "is a LoRA adapter. It needs"),
    ],
)
def test_an_adapter_that_cannot_be_merged_says_why(tmp_path, config, message):
    plain = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    (tmp_path / "adapter_config.json").write_text(json.dumps(plain | config))
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_a_head_of_its_own_survives_a_config_that_says_tied(tiny, tmp_path):
    def tie(config):
        for part in (config["thinker_config"], config["thinker_config"]["text_config"]):
            part["tie_word_embeddings"] = True

    honest = tiny("qwen2_5_omni")
    edit_json(shutil.copytree(honest.folder, tmp_path / "base") / "config.json", tie)
    run = train(opened(tmp_path / "base"), tmp_path / "a", *STEP)
    assert_same_run(run, train(honest, tmp_path / "b", *STEP))
    assert not opened(run / "model").network_config.tie_word_embeddings
    assert not torch.equal(TensorFiles(run / "model")[HEAD], honest.files[HEAD])


def test_a_template_that_opens_the_thought(tiny, tmp_path):
    def open_it(file):
        file["chat_template"] += "{%- if add_generation_prompt -%}<think>\n{%- endif -%}"

    base = shutil.copytree(tiny("qwen2_5_omni").folder, tmp_path / "base")
    edit_json(base / "chat_template.json", open_it)
    model = opened(base)
    run = train(model, tmp_path / "run", *STEP, "run.export=false")
    assert {x["response"][:7] for x in lines(run / "rollouts.jsonl")} == {"<think>"}

    rows = [{"prompt": "?", "completion": text} for text in ("<think>a</think>b", "b")]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = compose("train", ["data=chat", f"data.path={tmp_path / 'rows.jsonl'}"]).data
    split = TokenizedSplit(data.build().train, model, data, replies=1)
    for row in map(split.read, range(2)):
        text = model.chat.decode((row.prompt + row.replies[0]).ids)
        assert (text.count("<think>"), text.count("</think>")) == (1, 1)


def test_a_killed_evaluation_s_temporary_export_is_removed(tiny, tmp_path):
    run = train(tiny("qwen2_5_omni"), tmp_path / "run", *STEP, "run.export=false")
    (stale := run / "checkpoints/temporary-export-killed/model").mkdir(parents=True)
    words = ["data=sounds", "eval.limit=1", "sampler.max_new_tokens=1", f"run.dir={tmp_path}/e"]
    assert main(["eval", f"model.path={run}/checkpoints/step_1", *words]) == 0
    assert not stale.parent.exists()
