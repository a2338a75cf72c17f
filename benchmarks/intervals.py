"""How often the 95% intervals cover the truth, on simulated speakers.

python benchmarks/intervals.py [TRIALS]
"""

from __future__ import annotations

import sys
from typing import NamedTuple

import numpy as np

from omni_rl.scoring.statistics import (
    difference_interval,
    paired_difference,
    rate_interval,
    share_interval,
)

SCORES = ("WER", "accuracy", "WER difference", "accuracy difference")


class Population(NamedTuple):
    mean: float  # of the speakers' error rates, which follow a beta distribution
    deviation: float
    is_even: (
        bool  # if not, the rows per speaker are log-normal, and a tenth have over 3 times as many
    )


POPULATIONS = {
    "30 ± 10%, 20 rows each": Population(0.3, 0.1, is_even=True),
    "30 ± 10%, uneven": Population(0.3, 0.1, is_even=False),
    "10 ± 8% (skewed), 20 rows each": Population(0.1, 0.08, is_even=True),
    "10 ± 8% (skewed), uneven": Population(0.1, 0.08, is_even=False),
}


def coverage(
    population: Population, speakers: int, trials: int, by_speaker: bool = True
) -> dict[str, float]:
    """The second model has 0 to 40% fewer errors on each speaker, and so a fifth on average."""
    random, mean = np.random.default_rng(0), population.mean
    size = mean * (1 - mean) / population.deviation**2 - 1
    hits = np.zeros(len(SCORES))
    for _ in range(trials):
        spread = random.lognormal(0, 0 if population.is_even else 0.9, speakers)
        speaker = np.repeat(np.arange(speakers), np.ceil(20 * spread).astype(int))
        first = random.beta(mean * size, (1 - mean) * size, speakers)
        rates = first[speaker], (first * random.uniform(0.6, 1, speakers))[speaker]
        words = random.integers(4, 20, len(speaker))
        old, new = (np.stack([random.binomial(words, p), words], 1).tolist() for p in rates)
        ids = list(map(str, range(len(speaker))))
        right = [dict(zip(ids, (random.random(len(p)) > p).tolist(), strict=True)) for p in rates]
        clusters = speaker.tolist() if by_speaker else ids
        paired = paired_difference(right[0], right[1], dict(zip(ids, clusters, strict=True)))
        found = (
            (mean, rate_interval(old, clusters)),
            (1 - mean, share_interval(list(right[0].values()), clusters)),
            (-mean / 5, difference_interval(old, new, clusters)),
            (mean / 5, paired.interval),
        )
        hits += [low <= truth <= high for truth, (low, high) in found]
    return dict(zip(SCORES, (hits / trials).tolist(), strict=True))


def main(trials: int = 2000) -> None:
    print(f"| Speakers' error rates | Speakers | {' | '.join(SCORES)} | WER, by rows |")
    print("|---" * (len(SCORES) + 3) + "|")
    for name, population in POPULATIONS.items():
        for speakers in (2, 6, 10, 100):
            by_rows = coverage(population, speakers, trials, by_speaker=False)["WER"]
            cells = (*coverage(population, speakers, trials).values(), by_rows)
            print(f"| {name} | {speakers} | {' | '.join(f'{c:.1%}' for c in cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
