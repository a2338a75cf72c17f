"""eval.json as a few lines for the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def describe(summary: Mapping[str, Any]) -> str:
    lines = [f"data={summary['data']}, split {summary['split']}: {summary['total']} questions"]
    for rule, tally in summary["rules"].items():
        if tally["total"]:
            mark = "  <- accuracy" if rule == summary["rule"] else ""
            lines.append(f"  {rule:<12} {_share(tally)}{mark}")
    if summary["silent_accuracy"] is not None:
        lines.append(f"  {'silenced':<12} {summary['silent_accuracy']:6.1%}")
    if len(summary["pass_at_k"]) > 1:
        lines += [f"  {f'pass@{k}':<12} {p:6.1%}" for k, p in summary["pass_at_k"].items()]
    if summary["reward"] is not None:
        lines.append(f"  {'reward':<12} {summary['reward']:6.3f}")
    for column, groups in summary["by"].items():
        if 1 < len(groups) <= 10:
            lines.append(f"By {column}:")
            width = max(12, *map(len, groups))
            lines += [f"  {name:<{width}} {_share(tally)}" for name, tally in groups.items()]
    remarks = {
        "missing": "replies are missing, and count as wrong",
        "truncated": "replies were cut off by sampler.max_new_tokens",
        "unscored": "rows have no gold answer, and are not scored",
        "skipped": "bad rows are left out",
        "unmatched": "predictions have an id that is not in this split, and are left out",
    }
    lines += [f"{summary[key]} {remark}." for key, remark in remarks.items() if summary.get(key)]
    return "\n".join(lines)


def _share(tally: Mapping[str, Any]) -> str:
    low, high = tally["interval"]
    count = f"{tally['correct']:g}/{tally['total']}"
    return f"{tally['accuracy']:6.1%}  {count}, 95% interval {low:.1%} to {high:.1%}"
