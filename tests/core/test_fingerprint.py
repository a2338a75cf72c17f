import os
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial, wraps

import numpy as np
import pandas
import pytest
import torch

from omni_rl import Media
from omni_rl.core import fingerprint as module
from omni_rl.core.fingerprint import fingerprint
from tests.support.tables import rewrite


@pytest.mark.parametrize("remembered", [False, True])
def test_a_file_is_known_by_its_bytes(tmp_path, monkeypatch, remembered):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if remembered:
        monkeypatch.setattr(module, "_SETTLED_SECONDS", -1)
        monkeypatch.setattr(module, "_REMEMBERED_BYTES", 0)
    one, copy = tmp_path / "one", tmp_path / "copy"
    for file in (one, copy):
        file.write_bytes(bytes(1 << 20))
    before = fingerprint(one)
    assert fingerprint(copy) == before
    assert fingerprint(Media(one)) == fingerprint(Media(copy)) != fingerprint(Media(one, start=1))
    changed_at = one.stat().st_ctime_ns
    while one.stat().st_ctime_ns == changed_at:
        rewrite(one, bytes(1 << 19) + b"!" + bytes((1 << 19) - 1))
    assert fingerprint(one) != before
    assert bool(list(tmp_path.glob("omni_rl/hashes/*"))) == remembered


def scaled(task, trajectory, settings):
    return settings


def closure(value):
    return lambda task, trajectory: value


def through_a_global(value):
    scope = {"__name__": "notebook", "WEIGHT": value}
    exec("def helper(): return WEIGHT\ndef reward(task, trajectory): return helper()", scope)
    return scope["reward"]


def decorated(value):
    inner = closure(value)
    return wraps(inner)(lambda *arguments: inner(*arguments))


@dataclass
class Settings:
    weight: float


class Scale:
    def __init__(self, weight):
        self.weight, self.library = weight, os

    def __call__(self, task, trajectory):
        return self.weight


def in_a_notebook(code):
    def make(value):
        scope = {"__name__": "notebook", "cache": cache}
        exec(code.replace("VALUE", str(value)), scope)
        return scope["reward"]

    return make


@pytest.mark.parametrize(
    "make",
    [
        lambda value: partial(scaled, settings={"nested": {"weight": value}}),
        lambda value: partial(scaled, settings={value}),
        lambda value: partial(scaled, settings=np.array([value])),
        lambda value: partial(scaled, settings=Settings(value)),
        lambda value: Scale(value).__call__,
        Scale,
        closure,
        decorated,
        through_a_global,
        lambda value: partial(scaled, settings=torch.tensor([value])),
        lambda value: partial(scaled, settings=pandas.DataFrame({"word": ["a"], "w": [value]})),
        lambda value: partial(scaled, settings=range(int(4 * value))),
        lambda value: partial(scaled, settings=Decimal(value)),
        in_a_notebook("@cache\ndef helper(): return VALUE\ndef reward(): return helper()"),
        in_a_notebook("class reward:\n @staticmethod\n def __call__(): return VALUE"),
        in_a_notebook("class A:\n def __call__(self): return VALUE\nclass reward(A): pass"),
        in_a_notebook("class A:\n def f(self): return VALUE\na = A()\ndef reward(): return a.f()"),
    ],
)
def test_a_function_is_known_by_the_values_that_it_uses(make):
    assert fingerprint(make(1.0)) == fingerprint(make(1.0)) != fingerprint(make(0.25))


def test_a_module_s_own_classes_cost_little_and_are_the_same_in_every_process(tmp_path):
    script = """
import enum, pydantic
from omni_rl.core.fingerprint import fingerprint
class Settings(pydantic.BaseModel):
    words: int = 3
SETTINGS, Grade = Settings(), enum.Enum("Grade", list("ABCDEFGHIJKL"))
def reward(task, trajectory):
    return Grade.A.value + SETTINGS.words + Settings.model_validate({}).words
print(fingerprint(reward))
"""
    found = {subprocess.check_output([sys.executable, "-c", script], timeout=60) for _ in range(2)}
    assert len(found) == 1
