"""SFT on whole conversations, against each family's own chat template."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from omni_rl import Message, Task
from omni_rl.data.sets.chat import ChatOptions
from omni_rl.engine.dataset.loader import TokenizedSplit
from omni_rl.models.options import AutoModelOptions
from omni_rl.testing import FAMILIES, Stock, cases
from tests.support.runs import lines, train
from tests.support.shrunk import shrink
from tests.support.tables import write_clip, write_jsonl

pytestmark = pytest.mark.slow

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT = "<think>\nIt said rain.\n</think>\n\n"


@pytest.fixture(scope="module", params=FAMILIES)
def real(request, test_data, tmp_path_factory):
    folder = shrink(test_data, request.param, tmp_path_factory.mktemp("shrunk") / "model")
    return AutoModelOptions(path=str(folder), dtype="float32").build()


def reply(text, trained=True):
    return Message("assistant", (text,), trained=trained)


def read(model, *messages, **fields):
    task = Task("t", messages, **{"demonstration": "Bye.", **fields})
    return TokenizedSplit([task], model, ChatOptions(), replies=1).read(0)


def turns_of(model, row):
    """For each run of targets: the text before it, with one placeholder a clip, and its own."""
    for example in row.examples:
        whole, mask = example.prompt + example.continuation, (False, *example.mask, False)
        edges = [
            len(example.prompt) + at for at in range(len(mask) - 1) if mask[at] != mask[at + 1]
        ]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            spans = tuple(span for span in whole.spans if span.offset < start)
            before = model.collapse(replace(whole, ids=whole.ids[:start], spans=spans))
            yield before, model.chat.decode(whole.ids[start:end], special=True)


def stock_turns(model, template, chat, end="<|im_end|>", **variables):
    """What transformers prompts each reply with."""
    tokenizer, settings = model.chat.tokenizer, {"chat_template": template, "tokenize": False}
    for at, message in enumerate(chat):
        if message["role"] == "assistant":
            text = tokenizer.apply_chat_template(
                chat[:at], add_generation_prompt=True, **settings, **variables
            )
            yield tokenizer.encode(text, add_special_tokens=False), message["content"] + end


def as_chat(messages):
    def content(message):
        clips = [{"type": "audio", "audio": ""} for _ in message.media]
        return [*clips, {"type": "text", "text": message.text}] if clips else message.text

    return [{"role": message.role, "content": content(message)} for message in messages]


@pytest.mark.parametrize(("thought", "thinks"), [("", True), (THOUGHT, True), ("", False)])
def test_each_reply_is_a_target_after_the_prompt_that_qwen_s_template_gives_it(
    real, thought, thinks
):
    messages = [
        *(Message("user", (cases.clip(1), "The weather?")), reply(CALL)),
        *(Message("tool", ("rain",)), reply(f"{thought}It rains.")),
        *(Message("user", ("And here?",)), reply("Play it.")),
        Message("user", (cases.clip(1, seed=1), "This.")),
    ]
    row = read(real, *messages, template={"enable_thinking": thinks})
    template = json.loads((real.folder / "chat_template.json").read_text())["chat_template"]
    chat = as_chat([*messages, reply("Bye.")])
    assert [*turns_of(real, row)] == [*stock_turns(real, template, chat, enable_thinking=thinks)]
    # Qwen3 drops earlier thoughts, the empty ones that it opens a reply with too.
    rewrites = real.config.model_type == "qwen3_omni_moe"
    assert len(row.examples) == (1 if not rewrites else 2 if thought else 1 if thinks else 4)


@pytest.mark.parametrize(
    ("family", "name", "end"),
    [("audioflamingo3", "audio-flamingo-3", "<|im_end|>"), ("glmasr", "glm-asr", None)],
)
def test_other_families_templates(tiny, test_data, tmp_path, family, name, end):
    folder = shutil.copytree(tiny(family).folder, tmp_path / "model")
    shutil.copy(test_data / "chat-templates" / name / "chat_template.jinja", folder)
    model = AutoModelOptions(path=str(folder)).build()
    messages = [Message("user", (cases.clip(1), "Who?")), reply("Bo."), Message("user", ("Ok.",))]
    template, chat = (folder / "chat_template.jinja").read_text(), [*messages, reply("Bye.")]
    row = read(model, *messages)
    expected = stock_turns(model, template, as_chat(chat), end or "<|user|>")
    assert [*turns_of(model, row)] == [*expected] and len(row.examples) == 1


def test_context_carries_no_loss_and_a_reply_with_a_clip_is_refused(tiny):
    model, asked = tiny(FAMILIES[0]), Message("user", ("Who?",))
    row = read(model, asked, reply("Al.", False), asked, reply("Bo."), asked, demonstration=None)
    assert [text for _, text in turns_of(model, row)] == ["Bo.<|im_end|>"]
    spoken = Message("assistant", (cases.clip(1),), trained=True)
    assert "message 2 is a reply with audio" in str(read(model, asked, spoken, asked))


def test_training_and_validation_take_stock_transformers_loss_on_every_reply(tiny, tmp_path):
    model, asked = tiny(FAMILIES[0]), ["Hello.", "<audio>Who is it?", "Thanks."]
    chat = []
    for question, answer in zip(asked, ("Hi.", "It is Bo.", "Bye."), strict=True):
        chat += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for seed, name in enumerate(("train", "held")):
        write_clip(tmp_path / f"{name}.wav", 300 + 900 * seed, seconds=1)
        write_jsonl(tmp_path / f"{name}.jsonl", [{"messages": chat, "audios": [f"{name}.wav"]}])
    data = [f"data.path={tmp_path}/train.jsonl", f"data.validation_path={tmp_path}/held.jsonl"]
    more = ["algo=sft", "data=chat", "reward=[]", "optim.lr=0", "run.steps=1", "run.export=false"]
    (logged,) = lines(train(model, tmp_path / "run", *data, *more) / "metrics.jsonl")

    stock = Stock(model)

    def loss(name, change=lambda task: task):
        task = change(ChatOptions(path=str(tmp_path / f"{name}.jsonl")).build().train[0])
        messages, logprobs = [*task.messages, reply(task.demonstration)], []
        for at in (1, 3, 5):  # each reply alone, as a row of one turn
            context = [replace(message, trained=False) for message in messages[:at]]
            (example,) = read(model, *context, demonstration=messages[at].text).examples
            logprobs.append(stock.logprobs(example).detach())
        return pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)

    assert (logged["loss"], logged["val/loss"]) == (loss("train"), loss("held"))
    assert logged["val/loss"] != logged["val/silent_loss"] == loss("held", Task.silenced)
