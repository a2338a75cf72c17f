"""Families register by `model_type`."""

import json
import shutil

import pytest

from omni_rl.core.errors import UserError
from omni_rl.models.options import AutoModelOptions
from tests.support.packages import install_package

SOURCE = """
from omni_rl.models.base import Model
from omni_rl.models.families.causal_lm import CausalLM
from omni_rl.models.families.whisper import Whisper

class Louder(Whisper): ...
class Wordy(CausalLM): ...
class Unfinished(Model): ...
"""


@pytest.fixture
def install(monkeypatch, tmp_path):
    def install(package, **families):
        files = {"acme_families.py": SOURCE}
        install_package(monkeypatch, tmp_path, package, {"family": families}, files)

    return install


def test_one_from_outside_wins_over_the_built_in(tiny, install):
    assert type(tiny("whisper")).__name__ == "Whisper"
    install("acme", whisper="acme_families:Louder")
    chosen = tiny("whisper", language="de")
    detected = AutoModelOptions(path=str(chosen.folder)).build()
    assert type(chosen).__name__ == type(detected).__name__ == "Louder"


def test_a_new_model_type_finds_its_family(tiny, install, tmp_path):
    folder = shutil.copytree(tiny("qwen2_5_omni").folder, tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2"}))
    assert type(AutoModelOptions(path=str(folder)).build()).__name__ == "CausalLM"
    install("acme", qwen2="acme_families:Wordy")
    assert type(AutoModelOptions(path=str(folder)).build()).__name__ == "Wordy"


def test_two_from_outside_are_both_named(tiny, install):
    install("acme", whisper="acme_families:Louder")
    install("zenith", whisper="acme_families:Louder")
    with pytest.raises(UserError, match="whisper is defined by both acme and zenith"):
        tiny("whisper")


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("no_such_module:Family", "ModuleNotFoundError"),
        ("json:loads", "must be a subclass of Model, from omni_rl.models.base"),
        ("acme_families:Unfinished", "must define network_class"),
    ],
)
def test_a_broken_one_is_named_and_spares_the_others(tiny, install, target, cause):
    install("acme", whisper=target)
    with pytest.raises(UserError, match=f"whisper, from the package acme, .*{target}.*{cause}"):
        tiny("whisper")
    assert type(tiny("qwen2_5_omni")).__name__ == "Qwen25Omni"
