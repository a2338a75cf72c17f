"""What the Megatron tests look at inside a rank."""

from contextlib import ExitStack
from unittest import mock

import torch
import torch.distributed as dist

from omni_rl.models.weights import tensor_files

_COLLECTIVES = ("broadcast", "all_gather", "all_gather_into_tensor", "all_reduce")


def gradient_bytes(learner):
    gradients = [vars(p)["main_grad"] for p in learner._policy.parameters() if p.requires_grad]
    return sum(gradient.untyped_storage().nbytes() for gradient in gradients)


def optimizer_bytes(learner):
    return sum(tensor.nbytes for tensor in learner._optimizer.tensors())


def events_of(learner, method, *args):
    """The collectives that a call makes and the files that it writes, in order."""
    events = mock.Mock()
    with ExitStack() as stack:
        for owner, name in [*((dist, n) for n in _COLLECTIVES), (tensor_files, "write_shard")]:
            spy = stack.enter_context(mock.patch.object(owner, name, wraps=getattr(owner, name)))
            events.attach_mock(spy, name)
        list(getattr(learner, method)(*args) or ())
    return [call[0] for call in events.mock_calls]


def combine_experts_outputs(learner):
    """Eight bf16 outputs for each token as the first layer combines them, and their exact sum."""
    dispatcher = learner._policy.layers["0"].mlp.token_dispatcher
    tokens = torch.arange(50).repeat(routes := 8)
    outputs = torch.randn(len(tokens), 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    dispatcher.hidden_shape = dispatcher.hidden_shape_before_permute = (50, 64)
    dispatcher.routing_map, dispatcher.reversed_local_input_permutation_mapping = None, tokens
    with mock.patch.object(dispatcher.config, "moe_router_topk", routes):
        combined = dispatcher.combine_postprocess(outputs)
    return combined, outputs.double().view(routes, 50, 64).sum(0)
