import asyncio
import json
from itertools import product

import pytest

from omni_rl.cli.main import main
from omni_rl.config import compose
from omni_rl.engine.dataset.splits import open_splits
from omni_rl.models.families.tiny import build_tiny
from tests.support.chat_server import chat_server
from tests.support.runs import lines
from tests.support.show import Scripted, detective, env_words, serve, write_show


def scripted_turns(options):
    """SFT rows from three episodes of each of 16 questions. In two, the script only guesses."""
    env, tasks = options.env.build(), list(open_splits(options.data).train)
    for label, number, script in product(range(4), range(4), range(3)):
        task = [task for task in tasks if task.answer == f"a{label}"][number]
        guess = f"<answer>a{(number + script) % 4}</answer>"
        policy = Scripted(*([guess] if script else [detective] * 3))
        episode = asyncio.run(env.rollout(task, policy))
        chat = [{"role": message.role, "content": message.text} for message in episode.messages]
        yield from ({"messages": chat[:end]} for end in range(2, len(chat) + 1, 2))


@pytest.mark.slow
def test_grpo_teaches_a_small_model_to_use_the_tools(tmp_path):
    write_show(tmp_path, 50)
    with chat_server() as server:
        server.respond = serve
        task = [*env_words(tmp_path, server.url), "env.rules=Find out.", "env.max_turns=2"]
        task += ["data.validation_size=80", "sampler.max_new_tokens=16"]
        rows = list(scripted_turns(compose("train", task)))
        (tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, rows)))
        texts = [message["content"] for row in rows for message in row["messages"]]
        build_tiny("qwen2_5_omni", tmp_path / "base", texts=texts)

        def train(model, name, *words):
            quiet = ("run.eval_every=0", "optim.betas=[0.9,0.98]", "optim.schedule=linear")
            assert main([f"model.path={model}", f"run.dir={tmp_path / name}", *quiet, *words]) == 0
            return tmp_path / name / "model"

        sft = ("algo=sft", "data=chat", f"data.path={tmp_path / 'turns.jsonl'}", "optim.lr=2e-3")
        sft += ("data.turns=last", "run.text_only=true")  # each turn has its own row
        warm = train(tmp_path / "base", "sft", *sft, "data.validation_size=0", "run.steps=500")
        agent = train(
            warm, "grpo", *task, "optim.lr=2e-4", "run.steps=30", "algo.prompts_per_step=4"
        )

        server.respond = lambda body: "" if "image_url" in str(body) else serve(body)
        assert main(["eval", f"model.path={agent}", *task, f"run.dir={tmp_path / 'blank'}"]) == 0

    before = json.loads((tmp_path / "grpo" / "start.json").read_text())["val/accuracy"]
    after = lines(tmp_path / "grpo" / "metrics.jsonl")[-1]["val/accuracy"]
    blanked = json.loads((tmp_path / "blank" / "eval.json").read_text())
    print(f"warm start {before:.1%}, after GRPO {after:.1%}, blanked {blanked['accuracy']:.1%}")
    assert after >= before + 0.2 and after >= 0.75
    assert blanked["total"] == 80 and blanked["accuracy"] <= 0.35  # chance is 0.25
