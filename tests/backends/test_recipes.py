"""The real recipes through the command line, on Ray with vLLM, scaled down to tiny models."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pyarrow as pa
import pytest
import torch
import yaml

from omni_rl.cli.main import main
from omni_rl.models.weights.tensor_files import TensorFiles
from tests.support.processes import assert_none_left, marked, wait_until
from tests.support.runs import lines

pytestmark = pytest.mark.timeout(1200)

SIZES = "algo.prompts_per_step=2 sampler.max_new_tokens=12 data.validation_size=4"
ON_TWO = "cluster.nodes=1 cluster.workers_per_node=2"
EXPERTS = f"{ON_TWO} learner.expert_parallel=2 sampler.tensor_parallel=2 sampler.expert_parallel=2"


@pytest.fixture(scope="module")
def data(test_data, tmp_path_factory):
    """Spoken digits in the layouts of both data sets."""
    digits, avqa = test_data / "spoken-digits", tmp_path_factory.mktemp("avqa")
    rows = []
    for row in lines(digits / "data.jsonl")[::27]:
        options = {text: f"{x}. {text}" for x, text in zip("ABCD", row["choices"], strict=True)}
        rows.append(
            {
                "audio": {"bytes": (digits / row["audio_path"]).read_bytes(), "path": None},
                "question": "\n".join([row["question"], "Choices:", *options.values()]),
                "answer": options[row["answer"]],
            }
        )
    for split, part in (("train", rows[8:]), ("validation", rows[:8])):
        (avqa / split).mkdir()
        table = pa.Table.from_pylist(part)
        with pa.ipc.new_stream(avqa / split / "data-00000-of-00001.arrow", table.schema) as writer:
            writer.write_table(table)
    return {"audiomcq": digits, "avqa": avqa}


@pytest.fixture(scope="module")
def warm(data, tmp_path_factory):
    """A model that sometimes writes answer tags, so that the recipes' own rewards differ."""
    root = tmp_path_factory.mktemp("warm")

    def build(name):
        words = f"algo=sft model={name} data=audiomcq data.validation_size=0 optim.lr=3e-3"
        paths = [f"model.path={root}/{name}", f"data.path={data['audiomcq']}"]
        if not (folder := root / f"{name}-sft").exists():
            assert main([*words.split(), *paths, f"run.dir={folder}", "run.steps=60"]) == 0
        return folder / "model"

    return build


@contextmanager
def command(words, log, mark, under=()):
    with log.open("a") as output:
        process = subprocess.Popen(
            [*under, sys.executable, "-m", "omni_rl", *words],
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        processes = marked(mark)
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        print(log.read_text())
    assert_none_left(mark, processes)


def wait_for(process, condition):
    wait_until(lambda: condition() or process.poll() is not None, 500, lambda: "the run")
    assert process.poll() is None


def check_training(run, backends):
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert [config[part]["plugin"] for part in ("learner", "sampler", "cluster")] == backends
    steps = lines(run / "metrics.jsonl")
    assert [step["step"] for step in steps] == list(range(1, len(steps) + 1))
    assert max(step["logprob_gap"] for step in steps) < 1e-4
    assert any(rollout["advantage"] for rollout in lines(run / "rollouts.jsonl"))
    return steps


@pytest.mark.parametrize(
    "recipe, model, layout",
    [
        (
            "audiomcq_7b",
            "tiny_omni",
            f"{ON_TWO} learner.tensor_parallel=2 sampler.tensor_parallel=2",
        ),
        ("audiomcq_30b", "tiny_omni_moe", EXPERTS),
        ("avqa_3b", "tiny_omni", f"{ON_TWO} learner=torch"),
    ],
    ids=["audiomcq_7b", "audiomcq_30b", "fsdp2"],
)
def test_a_recipe_trains_is_killed_resumes_exports_and_is_scored(
    recipe, model, layout, warm, data, tmp_path, mark
):
    run, log, base = tmp_path / "run", tmp_path / "log", warm(model)
    shared = [f"recipe={recipe}", f"data.path={data[recipe.partition('_')[0]]}"]
    # At this rate, weights that failed to reach the sampler would show in the gap.
    more = f"{SIZES} {layout} algo.updates_per_step=2 optim.lr=1e-3 run.save_every=2"
    words = [*shared, f"model.path={base}", f"run.dir={run}", *more.split()]

    metrics = run / "metrics.jsonl"
    with command(words, log, mark) as process:
        wait_for(process, (run / "checkpoints/step_2").exists)
        processes = marked(mark)
        wait_for(process, lambda: metrics.read_text().count("\n") >= 3)
        process.kill()  # the driver alone, a step past its checkpoint
        assert_none_left(mark, processes)
    lost = lines(metrics)[2]

    with command(words, log, mark) as process:
        wait_for(process, (run / "checkpoints/step_4").exists)
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        assert process.wait(120) == 130
    assert "Resuming after step 2." in log.read_text()
    steps = check_training(run, ["torch" if "torch" in layout else "megatron", "vllm", "ray"])
    assert steps[2]["time/step"] != lost["time/step"]
    for name in ("loss", "grad_norm", "kl", "reward/mean"):
        assert steps[2][name] == pytest.approx(lost[name], rel=1e-4)

    checkpoint, exported = run / f"checkpoints/step_{len(steps)}", tmp_path / "model"
    assert main(["export", f"checkpoint={checkpoint}", f"to={exported}"]) == 0
    before, after = TensorFiles(base), TensorFiles(exported)
    assert before.shapes == after.shapes
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert {"thinker.lm_head.weight", "thinker.audio_tower.layers.0.fc1.weight"} <= moved
    assert not any(name.endswith("mlp.gate.weight") or "talker" in name for name in moved)

    words = ["eval", *shared, f"model.path={exported}", "eval.limit=6", "sampler.max_new_tokens=12"]
    words.append("eval.trained_rows=true")  # the warm start heard every clip
    assert main([*words, f"run.dir={tmp_path}/torch", "sampler=torch", "cluster=local"]) == 0
    assert json.loads((tmp_path / "torch/eval.json").read_text())["total"] == 6
    if recipe.startswith("audiomcq"):  # one export of each family; starting vLLM takes a minute
        with command([*words, f"run.dir={tmp_path}/vllm"], log, mark) as process:
            assert process.wait(500) == 0
        found, expected = (
            json.loads((tmp_path / sampler / "predictions.json").read_text())
            for sampler in ("vllm", "torch")
        )
        assert found == expected


def test_doctor_passes_on_the_3b_recipes_back_ends(tmp_path, mark):
    words = ["doctor", "recipe=avqa_3b", "cluster.workers_per_node=1", f"run.dir={tmp_path}"]
    with command(words, tmp_path / "log", mark) as process:
        assert process.wait(800) == 0
    report = (tmp_path / "doctor.txt").read_text()
    assert re.findall(r"^\w+=(\w+)", report, re.M) == ["megatron", "vllm", "ray"]
    assert re.search(r"ray \d.*vllm.* megatron-core \d", report) and "ok      resume" in report
    assert "Failed to load weights" not in (tmp_path / "log").read_text()


def test_the_30b_model_trains_from_three_words_and_stays_on_loopback(warm, data, tmp_path, mark):
    run, trace = tmp_path / "run", tmp_path / "trace"
    words = f"algo=grpo model=qwen3_omni_30b data=audiomcq {SIZES} {EXPERTS} run.steps=3".split()
    words += [f"model.path={warm('tiny_omni_moe')}", f"data.path={data['audiomcq']}"]
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg", "-o", trace]
    with command([*words, f"run.dir={run}"], tmp_path / "log", mark, strace) as process:
        assert process.wait(800) == 0
    assert len(check_training(run, ["megatron", "vllm", "ray"])) == 3
    assert (run / "model/config.json").is_file()
    pattern = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    targets = set(re.findall(pattern, trace.read_text(errors="replace")))
    assert {ip for _, ip in targets} - {"::ffff:127.0.0.1", "::1"} == {"127.0.0.1"}
    assert "53" not in {port for port, _ in targets}  # not even a name is looked up
