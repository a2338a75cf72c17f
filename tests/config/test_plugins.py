import asyncio
import inspect
import pickle

import pytest

from omni_rl import Message, Task, Trajectory, UserError
from omni_rl.cli.main import main
from omni_rl.config import compose
from tests.support.packages import install_package

pytestmark = pytest.mark.usefixtures("acme_installed")
TASK = Task("t", ())
REPLY = Trajectory("t", (Message("assistant", ("a barn owl",)),))


def train(*words):
    return compose("train", ["model=tiny_omni", "data=birds", *words])


def test_a_function_is_a_reward_whose_options_pickle():
    assert (
        train("reward=length", "reward.length.limit=3").reward["length"].build()(TASK, REPLY) == 0
    )
    options = train("reward=length", "reward.length.limit=3", "reward.length.unit=word")
    copy = pickle.loads(pickle.dumps(options))
    assert copy == options
    assert copy.reward["length"].build()(TASK, REPLY) == 1


def test_an_async_function_stays_async():
    reward = train("reward=mentions", "reward.mentions.word=owl").reward["mentions"].build()
    assert inspect.iscoroutinefunction(reward)
    assert asyncio.run(reward(TASK, REPLY)) == 1


def test_a_yaml_named_like_its_entry_point_extends_it():
    data = train("data=owls").data
    assert (data.plugin, data.path, data.prompt) == ("owls", "acme/owls", "{question}")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("data=gone", "acme-audio.*No module named 'acme_gone'"),
        ("reward=hasty", "rename its parameter `timeout`"),
        ("reward.length.unit=wrod", "Did you mean word"),
    ],
)
def test_an_unusable_plugin_says_why(word, message):
    with pytest.raises(UserError, match=message):
        train("reward=length", word)


def test_a_plugin_wins_over_a_built_in(monkeypatch, tmp_path, capsys):
    entry_points = {"reward": {"wer": "own_wer:wer"}}
    files = {"own_wer.py": "def wer(task, trajectory): return 0.25"}
    install_package(monkeypatch, tmp_path, "own-wer", entry_points, files)
    assert train("reward=wer").reward["wer"].build()(TASK, REPLY) == 0.25
    assert main(["list", "reward"]) == 0
    shown = " ".join(capsys.readouterr().out.split())
    assert "(from own-wer, in place of the built-in one)" in shown


def test_an_attribute_that_is_gone_names_its_fix(monkeypatch, tmp_path):
    files = {"eager.py": "import omni_rl\nclass Eager(omni_rl.EnvOptions): asks_at_once = True"}
    install_package(monkeypatch, tmp_path, "eager", {"env": {"eager": "eager:Eager"}}, files)
    with pytest.raises(UserError, match="Delete `asks_at_once`"):
        train("env=eager")


def test_a_clash_names_both_packages_and_breaks_only_its_own_name(monkeypatch, tmp_path):
    entry_points = {
        "reward": {"length": "x:y"},
        "env": {"wrong": "pathlib:Path"},
        "conf": {"rival": "rival_presets"},
    }
    files = {"rival_presets/__init__.py": "", "rival_presets/recipe/aviary.yaml": "{}"}
    install_package(monkeypatch, tmp_path, "rival", entry_points, files)
    assert "format" in train().reward
    for word in ("reward=length", "recipe=aviary"):
        with pytest.raises(UserError, match=r"both (acme-audio and rival|rival and acme-audio)"):
            train(word)
    with pytest.raises(UserError, match="subclass of EnvOptions"):
        train("env=wrong")
