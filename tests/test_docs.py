"""The commands, links and keys of the manual."""

import re
import shlex
from pathlib import Path

import pytest

import omni_rl
from benchmarks.spoken_digits import build_strings, find_recordings
from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.config.commands import COMMANDS
from omni_rl.media.audio import load_audio, wav_bytes
from omni_rl.sweeps.words import expand
from omni_rl.testing import cases
from tests.support.runs import lines

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    text = page.read_text().replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(r"^omni-rl (.*)", text, re.M)]


def save_rewards(page):
    """A page's first program is the file that its commands name."""
    if "my_rewards.py" in (text := page.read_text()):
        Path("my_rewards.py").write_text(re.findall(r"```python\n(.*?)```", text, re.S)[0])


def _without_launcher(words):
    return [word for word in words if not word.startswith(("hydra", "-m", "--multirun"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_valid_options(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_rewards(page)
    for words in commands(page):
        name = "train" if "=" in words[0] or words[0].startswith("-") else words.pop(0)
        if name in COMMANDS and "--help" not in words:
            assert [compose(name, point.words) for point in expand(_without_launcher(words))]


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [
        n for n in named if not ((ROOT / n).is_file() or (ROOT / "omni_rl" / n).is_file())
    ] == []


@pytest.mark.parametrize(
    "words",
    [
        ["data=sounds", "env=listen_again", "loss.entropy_coef=0.01", "loss.importance_cap=2"],
        ["data=sounds", "algo=sft"],
        ["data=preference", "data.path=pairs.jsonl", "algo=mpo", "run.text_only=true"],
    ],
    ids=["grpo", "sft", "mpo"],
)
def test_every_logged_metric_is_listed(tmp_path, monkeypatch, tiny, words):
    monkeypatch.chdir(tmp_path)
    pairs = (f'{{"prompt": "Which {n}?", "chosen": "dog", "rejected": "cat"}}\n' for n in range(4))
    Path("pairs.jsonl").write_text("".join(pairs))
    small = [f"model.path={tiny('qwen2_5_omni').folder}", "sampler.max_new_tokens=2", "run.steps=1"]
    small += ["algo.prompts_per_step=1", "data.validation_size=1", "run.export=false"]
    (logged,) = omni_rl.train(*small, *words).metrics
    listed = set(re.findall(r"`([\w/]+)`", (ROOT / "docs/tracking.md").read_text()))
    general = {re.sub("format|exact_alnum|(?<=[/_])accuracy", "NAME", key) for key in logged}
    assert {key for key in general if listed.isdisjoint([key, key.removeprefix("val/")])} == set()


@pytest.mark.slow
def test_the_tutorial_runs(tmp_path, monkeypatch, test_data, capsys):
    """On the real whisper-tiny, as written but for the number of steps."""
    strings = tmp_path / "strings"
    build_strings(find_recordings(test_data / "spoken-digits"), strings, {"train": 50, "test": 4})
    for split in ("train", "test"):
        for number, row in enumerate(lines(strings / f"{split}.jsonl")):
            clip = tmp_path / split / row["speaker"] / f"{number}.wav"
            clip.parent.mkdir(parents=True, exist_ok=True)
            (strings / row["audio_filepath"]).rename(clip)
            clip.with_suffix(".txt").write_text(row["text"])
    monkeypatch.chdir(tmp_path)
    page, short = ROOT / "docs/tutorial.md", ["run.steps=1", "data.validation_size=2"]
    clip, said = min(Path("test").rglob("*.wav")), {}
    save_rewards(page)
    for words in commands(page):
        words = [word.replace("test/bob/1.wav", str(clip)) for word in words]
        assert main(words + short * ("=" in words[0])) == 0
        said[words[0]] = capsys.readouterr().out
    assert re.search(r"after minus before .* points .* wer", said["report"])
    assert len(said["infer"].splitlines()) == 1 and said["infer"].strip()
    assert "reward/word_count" in lines(Path("runs/counted/metrics.jsonl"))[0]


@pytest.mark.slow
def test_the_commands_for_one_machine_run_at_tiny_size(tmp_path, monkeypatch, tiny):
    monkeypatch.chdir(tmp_path)
    rows = ["id,audio,question,A,B,answer"]
    for number in range(4):
        Path(f"{number}.wav").write_bytes(wav_bytes(load_audio(cases.clip(0.5, number))))
        rows.append(f"q{number},{number}.wav,Which?,dog,cat,{'AB'[number % 2]}")
    Path("questions.csv").write_text("\n".join(rows))
    small = [f"model.path={tiny('qwen2_5_omni').folder}", "sampler.max_new_tokens=4"]
    short = [*small, "run.steps=2", "algo.prompts_per_step=2"]

    def run(page, start, *more):
        words = next(words for words in commands(ROOT / page) if " ".join(words).startswith(start))
        assert main(list({word.partition("=")[0]: word for word in [*words, *more]}.values())) == 0

    run("docs/data.md", "check", small[0])
    run("README.md", "check", *short)
    run("README.md", "recipe=lora_1gpu", *short)
    run("README.md", "eval", "data=mcq", "data.path=questions.csv", small[1])
    run("docs/training.md", "export")
    run("docs/tracking.md", "report runs/first")
    run("docs/agents.md", "env=listen_again", *short)
    run("docs/configuration.md", "list")
    pair = '{"prompt": "Which?", "audio": "0.wav", "chosen": "dog", "rejected": "cat"}\n'
    Path("pairs.jsonl").write_text(pair * 2)
    run(
        "docs/algorithms.md",
        "recipe=mpo_audio",
        "algo.prompts_per_step=2",
        "data.validation_size=0",
    )
    assert Path("my-model/config.json").is_file() and len(list(Path("runs").iterdir())) == 4
