"""The rewards that hold a speech model, against stock transformers, jiwer and torch."""

import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers

from omni_rl import Group
from omni_rl.config import compose
from omni_rl.core.errors import BadRowError, UserError
from omni_rl.models.listeners import CtcListener, Heard
from omni_rl.models.options import WhisperOptions
from omni_rl.rewards.listener import ListenerOptions
from omni_rl.rewards.punctuation import PunctuationOptions, style_agreement
from omni_rl.scoring.transcripts import EditCounter, fold
from tests.support.listeners import build_ctc, group
from tests.support.runs import lines

# In a process of its own, since oneDNN reads the size of its cache once.
HEARD_AGAIN = """
import sys, numpy as np
from omni_rl.models.listeners import open_listener

listener = open_listener(sys.argv[1], "path")
for n in range(40):
    listener.hear([np.zeros(48_000 + 400 * n, np.float32)], ["en"], "cpu")
print("Again", flush=True)
listener.hear([np.zeros(48_000, np.float32)], ["en"], "cpu")
"""


@pytest.fixture(scope="module")
def ctc(tmp_path_factory):
    return build_ctc(tmp_path_factory.mktemp("ctc"))


@pytest.fixture
def clips(tmp_path):
    paths = [tmp_path / f"{n}.wav" for n in range(3)]
    for seed, (path, samples) in enumerate(zip(paths, (9000, 4000, 6500), strict=True)):
        soundfile.write(path, np.random.default_rng(seed).uniform(-0.5, 0.5, samples), 16_000)
    return paths


@pytest.fixture
def options(ctc, tmp_path):
    usual = {"plugin": "listener", "path": str(ctc), "device": "cpu", "cache": tmp_path / "heard"}
    return lambda kind=ListenerOptions, **keys: kind(**usual | keys)


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that a CTC model hears."""
    sizes, hear = [], CtcListener.hear
    monkeypatch.setattr(
        CtcListener, "hear", lambda s, c, *r: sizes.append(len(c)) or hear(s, c, *r)
    )
    return sizes


def stock_ctc(folder, clip, label="a"):
    """The text of a clip that is heard alone, and the model's own loss on `label`."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    inputs = processor(
        soundfile.read(clip)[0], text=label, sampling_rate=16000, return_tensors="pt"
    )
    with torch.no_grad():
        output = transformers.AutoModelForCTC.from_pretrained(folder)(**inputs)
    return processor.decode(output.logits[0].argmax(-1)), output.loss.item()


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")
def test_onednn_keeps_no_kernel_for_the_length_of_a_clip_that_was_heard_long_ago(ctc):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("ONEDNN_")}
    said = subprocess.check_output(
        [sys.executable, "-c", HEARD_AGAIN, ctc],
        env=inherited | {"ONEDNN_VERBOSE": "profile_create"},
        text=True,
    )
    assert "cache_miss" in said.partition("Again")[2]


@pytest.mark.parametrize(("by", "rate"), [("cer", jiwer.cer), ("wer", jiwer.wer)])
def test_it_is_one_less_the_error_rate_against_the_listeners_text(by, rate, ctc, clips, options):
    heard = " ".join(fold(stock_ctc(ctc, clips[0])[0]).split())
    replies = [heard, heard[:-2] + "xx", heard[3:], ""]
    asked = group(clips[0], *(f"{text.title()}." for text in replies), answer="not read")
    expected = [1 - rate(heard, text) for text in replies]
    assert options(by=by).build().score([asked]) == pytest.approx(expected)
    assert expected[0] == 1 > expected[1]


@pytest.mark.parametrize(
    "settings",
    [
        {"feat_extract_norm": "group"},
        {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "letters": "abcdef"},
        {"family": "Hubert"},
        {"family": "WavLM"},
        {"family": "Data2VecAudio"},
    ],
)
def test_a_batch_gives_each_clip_the_likelihood_that_it_has_alone(
    settings, clips, options, tmp_path, batches
):
    folder = build_ctc(tmp_path / "model", **settings)
    reward = options(path=str(folder), by="likelihood", batch_size=3).build()
    values = reward.score([group(clip, "A bad, cafe.", "abc " * 99) for clip in clips])
    label = "a bad cafe" if "letters" in settings else "A BAD CAFE"
    alone = [stock_ctc(folder, clip, label) for clip in clips]
    expected = [-loss / len(text) for text, loss in alone]
    assert list(map(math.log, values[::2])) == pytest.approx(expected, rel=1e-4)
    assert values[1::2] == [0, 0, 0] and batches == [3]  # no alignment fits so long a reply


def test_a_clip_is_heard_once_until_it_or_the_listener_changes(clips, options, batches, tmp_path):
    groups = [group(clip, "a", "b c") for clip in clips]
    values = options(batch_size=2).build().score([*groups, groups[0]])
    assert batches == [2, 1]
    copy = group(shutil.copy(clips[0], tmp_path / "copy.wav"), "a", "b c")
    silent = Group(copy.task.silenced(), copy.trajectories)
    assert options(by="wer", weight=2).build().score([silent]) and batches == [2, 1]
    assert options().build().score([*groups, silent]) == values and batches == [2, 1]

    soundfile.write(clips[1], np.ones(100) / 2, 16_000)
    options().build().score(groups)
    assert batches == [2, 1, 1]
    other = str(build_ctc(tmp_path / "other", seed=1))
    options(path=other, batch_size=3).build().score(groups)
    assert batches == [2, 1, 1, 3]


def test_a_damaged_or_unwritable_cache_changes_no_value(clips, options, batches, tmp_path, caplog):
    groups = [group(clips[0], "a", "b")]
    options().build().score(groups)  # the text alone will not do for a likelihood
    values = options(by="likelihood").build().score(groups)
    assert options(by="likelihood").build().score(groups) == values and len(batches) == 2
    (entry,) = (tmp_path / "heard").iterdir()
    content = bytearray(entry.read_bytes())
    content[len(content) // 2] ^= 1
    entry.write_bytes(content)
    assert options(by="likelihood").build().score(groups) == values and len(batches) == 3
    assert options(by="likelihood", cache=clips[0] / "no").build().score(groups) == values
    assert "Set reward.listener.cache" in caplog.text


def test_rows_that_it_cannot_judge_are_refused(clips, options, tiny, tmp_path):
    whisper, task = options(path=str(tiny("whisper").folder)), group(clips[0]).task
    german, klingon = (replace(task, template={"language": each}) for each in ("de-AT", "tlh"))
    whisper.check_task(german)
    options(language="german").check_task(german)
    soundfile.write(tmp_path / "long.wav", np.zeros(40_000), 16_000)
    for chosen, row, cause in [
        (options(), german, "cannot write its language, de-AT.*reward.listener.language=de-AT"),
        (whisper, klingon, "cannot write its language, tlh"),
        (whisper, group(tmp_path / "long.wav").task, "at most 2 s.*data.cut_seconds=2"),
        (options(), group(None).task, "the row has 0"),
    ]:
        with pytest.raises(BadRowError, match=cause):
            chosen.check_task(row)


def test_models_that_do_not_suit_are_refused(options, tiny, clips, tmp_path):
    headless = build_ctc(tmp_path / "headless")
    config = (headless / "config.json").read_text()
    transformers.AutoModel.from_pretrained(headless).save_pretrained(headless)
    (headless / "config.json").write_text(config)
    for chosen, cause in [
        (options(path=str(tiny("qwen2_5_omni").folder)), "of a model with a CTC head"),
        (options(path=str(tiny("whisper").folder), by="likelihood"), "needs a CTC model"),
        (options(PunctuationOptions), "Give a Whisper"),
        (options(path=str(headless)), "no weights for lm_head"),
        (options(path="/no/such"), "reward.listener.path=/no/such does not exist"),
    ]:
        with pytest.raises(UserError, match=cause):
            chosen.build().score([group(clips[0], "a")])
    with pytest.raises(ValueError, match="writes only English"):
        ListenerOptions(language="de")


def test_punctuation_hears_in_the_language_that_stands_in(options, tiny, clips):
    path = str(tiny("whisper").folder)
    model = WhisperOptions(path=path, language="de").build()
    task = model.with_language(group(clips[0], template={"language": "Romansh"}).task)
    assert options(PunctuationOptions, path=path).request(task)[1] == "de"
    with pytest.raises(BadRowError, match="cannot write its language, Romansh"):
        options(path=path).check_task(task)


def test_a_translation_is_english_and_no_transcript(options, tiny, clips):
    path = str(tiny("whisper").folder)
    model = WhisperOptions(path=path, task="translate").build()
    asked = group(clips[0], "Yes.", template={"language": "zh"})
    task, counter = model.with_language(asked.task), EditCounter("word", str.lower)
    assert counter.in_language(task) == counter != counter.in_language(asked.task)
    compare, heard = options(PunctuationOptions, path=path).compare, Heard("对。")
    assert compare(task, heard, *asked.trajectories) is None
    assert compare(asked.task, heard, *asked.trajectories) == 0
    with pytest.raises(BadRowError, match="the model translates"):
        options(path=path).check_task(task)


def test_the_whisper_recipe_keeps_the_style_of_the_commit_that_it_trains():
    words = ["recipe=asr_whisper", "data.path=t.jsonl", "model.revision=v2"]
    assert compose("train", words).reward["punctuation"].revision == "v2"


def test_the_whisper_recipe_says_how_to_train_another_family(tiny):
    words = ["recipe=asr_whisper", "data.path=t.jsonl"]
    with pytest.raises(UserError, match=r"Give a Whisper.*reward=\[wer\]"):
        compose("train", [*words, "model=tiny_omni"])
    other = ["model=auto", f"model.path={tiny('qwen2_5_omni').folder}"]
    with pytest.raises(UserError, match=r"Give a Whisper.*reward=\[wer\]"):
        compose("train", [*words, *other]).reward["punctuation"].memory()
    assert [*compose("train", [*words, *other, "reward=[wer]"]).reward] == ["wer"]


def test_a_whisper_that_never_stops_gives_no_reward(options, tiny, clips, caplog):
    reward = options(path=str(tiny("whisper").folder)).build()
    assert reward.score([group(clips[0], "a", "")]) == [None, None]
    assert "never stopped: 1, as in" in caplog.text


@pytest.mark.slow
def test_a_batch_of_whisper_tiny_hears_what_stock_transformers_does(options, test_data):
    folder, path = test_data / "librispeech-sample", "openai/whisper-tiny"
    files = [folder / row["audio_filepath"] for row in lines(folder / "test_other.jsonl")]
    files = sorted(files, key=lambda file: file.stat().st_size)[:2]
    processor = transformers.AutoProcessor.from_pretrained(path)
    model, groups = transformers.WhisperForConditionalGeneration.from_pretrained(path), []
    for file, language in zip(files, ("en", "es"), strict=True):
        mels = processor(soundfile.read(file)[0], sampling_rate=16000, return_tensors="pt")
        ids = model.generate(mels.input_features, language=language)[0]
        text = processor.decode(ids, skip_special_tokens=True)
        groups.append(group(file, text, fold(text), "", template={"language": language}))
    assert options(path=path, batch_size=2).build().score(groups) == [1, 1, 0] * 2
    assert options(PunctuationOptions, path=path).build().score(groups) == [1, 0, 0] * 2


@pytest.mark.parametrize(
    ("reference", "reply", "expected"),
    [
        ("We call it Bear.", "He calls them there now.", 1),  # the words are not its matter
        ("We call it Bear.", "We call it Bear", 2 / 3),
        ("We call it Bear.", "we call it bear", 0),
        ("We call it bear.", "We Call It Bear.", 2 / 5),
        ("We call it bear.", "WE CALL IT BEAR.", 1 / 5),
        ("Well, I don't.", "Well I don't.", 3 / 4),
        ("and then Ann said", "and then Ann said.", 1 / 2),  # a fragment gets no stop
        ("¿Qué tal?", "Qué tal?", 2 / 3),
        ("你好、世界。", "你好世界。", 1 / 2),
        ("Yes.", "", 0),
        ("no marks at all", "No marks at all.", None),
        ("", "Thank you.", None),
    ],
)
def test_punctuation_is_compared_where_either_text_has_some(reference, reply, expected):
    assert style_agreement(reference, reply) == pytest.approx(expected)
