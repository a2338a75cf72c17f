"""What whole commands open, run, connect to and write down."""

import json
import os
import re

import pytest

from tests.support.chat_server import chat_server
from tests.support.commands import command, finish
from tests.support.packages import install_package
from tests.support.parrot import CANARY, SAID
from tests.support.runs import lines, words
from tests.support.show import env_words, serve, write_show
from tests.support.watched import RECORD

KEYS = ("HF_TOKEN", "WANDB_API_KEY", "SAMPLER_API_KEY", "GROUNDING_API_KEY", "VISION_API_KEY")
SECRET = "0123456789abcdef" * 2 + "5ec4e7"


def train(model, folder, url):
    more = ("env=parrot", "env.max_listens=1", "logger=[wandb,tensorboard]", "run.steps=2")
    return words(model, folder / "run", *more), "run/rollouts.jsonl"


def evaluate_the_video_agent(model, folder, url):
    write_show(folder, 1)
    served = ["sampler=openai", f"sampler.base_url={url}", f"run.dir={folder / 'run'}"]
    more = [f"env.cache={folder / 'cache'}", "env.max_turns=1"]
    return ["eval", *env_words(folder, url), *served, *more], "run/predictions.json"


def make_pairs(model, folder, url):
    data = ["data=sounds", "data.rows=4", "pairs.samples=16", f"to={folder / 'pairs.jsonl'}"]
    return ["pairs", *data, "sampler=openai", f"sampler.base_url={url}"], "pairs.jsonl"


def respond(body):
    """As the video agent's services, as its policy, or to a question about a sound."""
    content = body["messages"][0]["content"]
    if "seed" not in body:
        return serve(body)
    if isinstance(content, str) or len(content) == 1:
        return f"<search>{SAID}</search>"
    option = content[-1]["text"].split("'")[1::2][body["seed"] % 4]
    return f"<think>{SAID}</think><answer>{option}</answer>"


@pytest.fixture(scope="module", params=[train, evaluate_the_video_agent, make_pairs])
def watched(request, tiny, test_rewards, tmp_path_factory):
    """A command's folder, which is also its home, what it said, and its audit events."""
    folder, outside = tmp_path_factory.mktemp("watched"), tmp_path_factory.mktemp("outside")
    settings = {key: f"{SECRET}{number:02d}" for number, key in enumerate(KEYS)}
    settings |= {RECORD: str(outside / "record"), "HOME": str(folder), "TMPDIR": str(folder)}
    settings |= {name: str(folder) for name in ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "HF_HOME")}
    with pytest.MonkeyPatch.context() as patch, chat_server() as server:
        entry = {"env": {"parrot": "tests.support.parrot:ParrotOptions"}}
        plugins = f"{test_rewards}{os.pathsep}{install_package(patch, outside, 'parrot', entry)}"
        server.respond = respond
        given, replies = request.param(tiny("qwen2_5_omni"), folder, server.url)
        with command(given, plugins, settings, "tests.support.watched") as process:
            said = finish(process, 0)
    assert all(SECRET in key for key in server.keys) and (server.keys or request.param is train)
    assert SAID in (folder / replies).read_text()
    events = lines(outside / "record")
    assert any(event == "open" and str(folder) in str(rest[0]) for event, *rest in events)
    return folder, said, events


def test_model_output_forms_no_path_and_no_command(watched):
    folder, _, events = watched
    assert not [event for event in events if CANARY in json.dumps(event)]
    assert not list(folder.parent.rglob(f"*{CANARY}*"))


def test_keys_reach_no_file_and_no_log(watched):
    folder, said, _ = watched
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in said


def test_nothing_is_unpickled(watched):
    assert not [event for event in watched[2] if event[0] == "pickle.find_class"]


def test_it_stays_on_loopback_and_looks_up_no_name(watched):
    """tests/backends/test_recipes.py traces Ray, vLLM and native code too."""
    hosts = set()
    for event, *arguments in watched[2]:
        if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"):
            hosts |= {arguments[1][0]} if isinstance(arguments[1], list) else set()  # or a file's
        elif re.fullmatch(r"socket\.get(addrinfo|hostby\w+|nameinfo)", event):
            hosts.add(str(arguments[0]))
    assert hosts <= {"127.0.0.1", "::1", "localhost"}
