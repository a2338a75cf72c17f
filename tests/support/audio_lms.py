"""Comparing an audio language model with its stock processor and forward pass."""

import os
import shutil
from dataclasses import replace

import numpy as np
import torch

from omni_rl.models.forward.network import Network
from omni_rl.models.forward.packing import pack
from omni_rl.models.options import AutoModelOptions
from omni_rl.models.weights.tensor_files import TensorFiles, write_tensors
from omni_rl.testing import examples_of, stock_of


def chosen(first, *others):
    """The families of a costly test. The others run on request, as CONTRIBUTING.md says."""
    return [first, *others] if os.environ.get("OMNI_RL_TEST_ALL_FAMILIES") else [first]


def open_folder(folder, **options):
    return AutoModelOptions(path=str(folder), **{"dtype": "float32", **options}).build()


def rewritten(folder, to, change):
    """A copy of a model's folder, with the tensors that `change` makes of its own."""
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("*.safetensors"))
    write_tensors(to, change(dict(TensorFiles(folder))).items())
    return to


def in_hub_layout(tensors):
    return {name.replace(".model.model.", ".model."): each for name, each in tensors.items()}


@torch.no_grad()
def stock_logprobs(module, inputs, reply):
    """Of the ids `reply`, after a prompt that the stock processor made."""
    ids = torch.cat([inputs["input_ids"], torch.tensor([reply])], dim=1)
    logits = module(**inputs | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}).logits
    return logits[0, -len(reply) - 1 : -1].log_softmax(1)[range(len(reply)), reply].numpy()


@torch.no_grad()
def largest_gap(model, prompts):
    """Between one packed row of all the prompts, and the stock model on each alone."""
    stock, examples, expected = stock_of(model), [], []
    for number, messages in enumerate(prompts):
        inputs = stock.inputs(messages)
        (example,) = examples_of(model, {str(number): messages}, (12,))
        assert list(example.prompt.ids) == inputs["input_ids"][0].tolist()
        examples.append(replace(example, temperature=None))
        expected.append(stock_logprobs(stock.module, inputs, example.continuation.ids))
    found = Network.load(model)(pack(model, examples, model.device)).logprobs
    return np.abs(found.numpy() - np.concatenate(expected)).max()
