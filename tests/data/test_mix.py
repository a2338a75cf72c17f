"""`data=mix`, and the prompt settings that any set takes."""

import json
from collections import Counter
from pathlib import Path

import pytest

import omni_rl
from omni_rl import UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.config.validation import restore
from omni_rl.engine.dataset.loader import RowOrder, Share
from omni_rl.engine.dataset.splits import open_splits
from tests.support.runs import assert_same_run, at_step, lines
from tests.support.tables import question, write_clip, write_jsonl

SOURCES = {
    "speech": {"data": "asr", "path": "speech.jsonl", "weight": 3, "reward": "[wer,varied]"},
    "quiz": {"data": "mcq", "path": "quiz/data.jsonl"},
}
MIX = ["data=mix", *(f"data.sources.{n}.{k}={v}" for n, s in SOURCES.items() for k, v in s.items())]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, test_rewards):
    monkeypatch.chdir(tmp_path)
    for n in range(8):
        write_clip(tmp_path / f"{n}.wav", 300 + 50 * n)
    speech = [{"id": f"q{n}", "audio": f"{n}.wav", "text": "a b"} for n in range(8)]
    write_jsonl(tmp_path / "speech.jsonl", speech)  # its ids are the quiz's too
    (tmp_path / "quiz").mkdir()
    write_jsonl(tmp_path / "quiz/data.jsonl", [question(n, audio=f"../{n}.wav") for n in range(6)])


def test_a_recipe_and_the_command_line_give_the_same_mixture(tmp_path):
    (tmp_path / "conf/recipe").mkdir(parents=True)
    sources = {**SOURCES, "speech": {**SOURCES["speech"], "reward": ["wer", "varied"]}}
    text = "# @package _global_\ndefaults: [override /data: mix]\ndata:\n  sources: "
    text += json.dumps(sources)
    (tmp_path / "conf/recipe/both.yaml").write_text(text)
    more = [
        "data.validation_size=2",
        "reward.wer.weight=3",
        "data.sources.quiz.prompt={question}, eh?",
    ]
    options = compose("train", [*MIX, *more])
    assert compose("train", ["--config-dir=conf", "recipe=both", *more]) == options
    assert restore(options.model_dump(mode="json")) == options
    speech, quiz = options.data.sources.values()
    assert (speech.metric, quiz.metric, quiz.reward) == (
        ("wer", "cer"),
        ("accuracy",),
        ("format", "exact_alnum"),
    )
    assert (quiz.data.validation_size, quiz.data.prompt) == (2, "{question}, eh?")
    assert options.reward["wer"].weight == 3


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data.sources.quiz.pth=x", "data.sources.quiz.pth is not an option.*Did you mean path"),
        ("data.sources.quiz.weight=-1", "data.sources.quiz.weight=-1"),
        ("data.sources.quiz.seed=x", "data.sources.quiz.seed=x"),
        ("data.sources.quiz.on_bad_row=skip", "Set data.on_bad_row"),
        ("data.sources.quiz.reward=[fromat]", "Did you mean format"),
        ("data.sources.quiz.reward.format.weight=1", "Set reward.format.weight"),
        ("data.sources.more.path=x", "data.sources.more.data is required"),
        ("data.path=x", "takes no path"),
    ],
)
def test_a_mistake_is_named(word, message):
    with pytest.raises(UserError, match=message):
        compose("train", [*MIX, word])


def test_a_mixture_needs_sources():
    with pytest.raises(UserError, match=r"data\.sources\.NAME\.data"):
        compose("train", ["data=mix"])


@pytest.mark.parametrize("weights", [(3, 1), (0.75, 0.25), (1, 0.001), (2**0.5, 1)])
def test_sources_take_turns_by_weight_and_finish_their_epochs(weights):
    order = RowOrder([Share(0, 7, weights[0]), Share(7, 1000, weights[1])], seed=0, shuffle=True)
    taken = [order.index_at(position) for position in range(400)]
    first = [index for index in taken if index < 7]
    assert len(first) == pytest.approx(400 * weights[0] / sum(weights), abs=1)
    assert sorted(first[:7]) == sorted(first[7:14]) == [*range(7)] and first[:7] != first[7:14]


@pytest.mark.slow
def test_each_row_gets_its_own_rewards_and_a_broken_run_resumes(tiny, tmp_path, monkeypatch):
    words = [*MIX, f"model.path={tiny('qwen2_5_omni').folder}", "data.validation_size=2"]
    words += ["algo.prompts_per_step=100", "algo.group_size=2", "algo.kl_coef=0", "run.steps=4"]
    words += ["sampler.max_new_tokens=2", "optim.lr=1e-3", "run.eval_at_start=false"]
    words += ["run.save_every=1", "run.best_metric=speech/cer"]
    assert main([*words, "run.dir=unbroken"]) == 0
    rollouts = lines(tmp_path / "unbroken/rollouts.jsonl")
    assert Counter((line["source"], *line["rewards"]) for line in rollouts) == {
        ("speech", "wer", "varied"): 600,
        ("quiz", "format", "exact_alnum"): 200,
    }
    last = lines(tmp_path / "unbroken/metrics.jsonl")[-1]
    assert {"val/speech/wer", "val/quiz/silent_accuracy", "source/quiz/reward/mean"} <= {*last}
    assert not {"val/speech/accuracy", "val/quiz/wer", "source/quiz/reward/wer"} & {*last}

    def kill():
        raise KeyboardInterrupt

    at_step(monkeypatch, 3, kill)
    assert [main([*words, "run.dir=broken"]) for _ in range(2)] == [130, 0]
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


def test_eval_scores_each_source_in_one_table(tiny, capsys):
    model = [f"model.path={tiny('qwen2_5_omni').folder}", "sampler.max_new_tokens=2"]
    both = omni_rl.evaluate(*model, *MIX, "run.dir=both")
    alone = omni_rl.evaluate(*model, "data=asr", "data.path=speech.jsonl", "run.dir=alone")
    assert both["sources"]["speech"] == alone and both.scores["speech/wer"] == alone.scores["wer"]
    table = [line.split()[:2] for line in str(both).splitlines()[2:5]]
    assert table == [["speech", "wer"], ["speech", "cer"], ["quiz", "accuracy"]]
    assert main(["report", "both", "alone", "to=all.html"]) == 0
    assert "alone minus both/speech" in capsys.readouterr().out
    assert compose("eval", ["data=[mmau,mmar]"]).data.sources["mmar"].data.plugin == "mmar"


def test_check_reads_every_source(capsys):
    assert main(["check", "model=tiny_omni", *MIX, "data.validation_size=2"]) == 0
    assert "train: 10 rows, 0 bad" in capsys.readouterr().out


def test_the_system_prompt_and_template_variables_reach_rows_without_their_own():
    rows = [{"prompt": "a"}, {"prompt": "b", "system": "Own.", "enable_thinking": True}]
    words = ["data=chat", f"data.path={write_jsonl(Path('chat.jsonl'), rows)}"]
    words += ["data.system=Listen, then answer.", "data.chat_template_kwargs.enable_thinking=false"]
    tasks = open_splits(compose("train", [*words, "data.validation_size=0"]).data).train
    assert [(task.messages[0].text, task.template["enable_thinking"]) for task in tasks] == [
        ("Listen, then answer.", False),
        ("Own.", True),
    ]
