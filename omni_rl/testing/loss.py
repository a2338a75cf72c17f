"""What every loss must do for its gradients not to depend on the layout."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from dataclasses import replace

import pytest
import torch

from omni_rl.core.objective import LossInput
from omni_rl.core.protocols import Loss


def random_input(
    lengths: Sequence[int], seed: int = 0, dtype: torch.dtype = torch.float64
) -> LossInput:
    """Every column, with policies far enough apart that some ratios are clipped."""
    generator = torch.Generator().manual_seed(seed)
    counts = torch.tensor(lengths)
    sequence = torch.repeat_interleave(counts)
    noise = torch.randn(6, len(sequence), generator=generator, dtype=dtype)
    logprobs = -3 - noise[0].abs()
    return LossInput(
        logprobs=logprobs.clone().requires_grad_(),
        sequence=sequence,
        lengths=counts,
        advantages=noise[2][sequence],
        sampler_logprobs=logprobs + 0.6 * noise[1] + 0.5 * noise[3],
        entropy=noise[5].abs().requires_grad_(),
        columns={"old": logprobs + 0.6 * noise[1], "reference": logprobs + 0.5 * noise[4]},
    )


def _sequences(batch: LossInput, start: int, stop: int) -> LossInput:
    inside = (start <= batch.sequence) & (batch.sequence < stop)
    fields = {
        n: value[inside] for n, value in vars(batch).items() if n not in ("lengths", "columns")
    }
    fields["sequence"] = fields["sequence"] - start
    columns = {name: values[inside] for name, values in batch.columns.items()}
    return LossInput(lengths=batch.lengths[start:stop], columns=columns, **fields)


class LossContract:
    """Subclass it with a fixture `loss`."""

    @pytest.fixture
    def batch(self, loss: Loss) -> LossInput:
        """With random log-probabilities in each named column that the loss needs."""
        lengths = [3, 1, 8, 2, 5, 13]
        named = enumerate(sorted(loss.needs - {"entropy"}), start=1)
        columns = {name: random_input(lengths, seed).old_logprobs for seed, name in named}
        batch = random_input(lengths)
        return replace(batch, columns={**columns, **batch.columns})

    def test_micro_batches_add_up_to_the_batch(self, loss: Loss, batch: LossInput) -> None:
        whole = loss(batch)
        parts = [loss(_sequences(batch, *cut)) for cut in ((0, 2), (2, 6))]
        total = parts[0].total + parts[1].total
        torch.testing.assert_close(total, whole.total)
        for name, value in whole.sums.items():
            torch.testing.assert_close(parts[0].sums[name] + parts[1].sums[name], value)
        gradients = [torch.autograd.grad(each, batch.logprobs)[0] for each in (whole.total, total)]
        torch.testing.assert_close(*gradients)
        assert gradients[0].any()

    def test_it_reads_only_the_columns_that_it_asks_for(self, loss: Loss, batch: LossInput) -> None:
        columns = {name: each for name, each in batch.columns.items() if name in loss.needs}
        entropy = batch.entropy if "entropy" in loss.needs else None
        assert loss(replace(batch, columns=columns, entropy=entropy)).total.isfinite()

    def test_it_pickles_for_other_processes(self, loss: Loss, batch: LossInput) -> None:
        assert pickle.loads(pickle.dumps(loss))(batch).total == loss(batch).total
