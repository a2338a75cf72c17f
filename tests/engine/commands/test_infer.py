import pytest

import omni_rl
from omni_rl import Waveform
from omni_rl.cli.main import main
from tests.support.runs import lines, train
from tests.support.tables import tone, write_clip, write_jsonl

pytestmark = pytest.mark.slow

SHORT = "sampler.max_new_tokens=12"


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory, test_rewards):
    return train(tiny("qwen2_5_omni"), tmp_path_factory.mktemp("run"), "run.steps=1")


def test_the_reply_alone_is_printed_and_is_that_of_eval(run, tmp_path, capsys):
    write_clip(clip := tmp_path / "my clip, 1.wav")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"audio": str(clip), "prompt": "What, then?"}])
    words = ["data=chat", f"data.path={rows}", f"run.dir={tmp_path}/eval", "data.system=Listen."]
    omni_rl.evaluate(f"model.path={run}/model", SHORT, "eval.silent=false", *words)
    expected = lines(tmp_path / "eval/replies.jsonl")[0]["reply"]["response"]
    for model in (run, run / "model", run / "checkpoints/step_1"):
        capsys.readouterr()
        words = [f"model.path={model}", f"audio={clip}", 'prompt="What, then?"', "system=Listen."]
        assert main(["infer", SHORT, *words]) == 0
        assert capsys.readouterr().out == f"{expected}\n"


def test_python_takes_samples_and_the_reply_depends_on_them(run):
    clips = [Waveform(tone(hertz, seconds=1), 16_000) for hertz in (200, 3000)]
    replies = {
        omni_rl.infer(f"model.path={run}", SHORT, audio=a, prompt="?") for a in (*clips, clips)
    }
    assert len(replies) == 3


def test_a_stop_text_ends_the_reply_and_top_k_of_one_is_greedy(run):
    words = [f"model.path={run}", "sampler.max_new_tokens=40", "prompt=Go on."]
    whole = omni_rl.infer(*words)
    assert omni_rl.infer(*words, "sampler.temperature=1", "sampler.top_k=1") == whole
    assert omni_rl.infer(*words, "sampler.temperature=1") != whole
    stop = next(letter for letter in whole[3:-3] if letter.isascii() and letter.isalpha())
    assert omni_rl.infer(*words, f"sampler.stop=[never,{stop}]") == whole[: whole.index(stop) + 1]


@pytest.mark.parametrize(
    ("words", "message"), [([], "Give audio"), (["audio=gone.wav"], "gone.wav")]
)
def test_a_missing_input_is_refused_before_the_model_is_opened(words, message, capsys):
    assert main(["infer", "model.path=/nowhere", *words]) == 2
    assert message in capsys.readouterr().err
