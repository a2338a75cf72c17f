"""Prints the tables of docs/results.md."""

from __future__ import annotations

import argparse
import asyncio
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.step.arithmetic import attention_flops, matmul_rate, step_flops, tokens
from benchmarks.step.runs import Checkout, Measurement, run_ours, run_swift
from benchmarks.step.turns import Turn
from benchmarks.step.workload import SIZES, Size, Workload, write_model
from omni_rl.models.forward.cpu_products import prefers_onednn
from omni_rl.models.options import WhisperOptions

# By reply length, the seconds of ms-swift's turn to our 1, so that the runs end at about one time.
_PEER_TURNS = {16: 4.0, 128: 2.0}
_SCALING = {"group": (4, 16, 64), "seconds": (1, 30, 60), "prompts": (32, 80)}


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


async def compare(
    here: Checkout,
    before: Checkout | None,
    model: Path,
    size: Size,
    swift: Path | None,
    rate: float,
) -> None:
    times = ("Step (s)", "Range (s)", "Sample, reference, train (s)")
    print_header("Reply tokens", "System", *times, "Peak (GB)", "Matmul share", "Slower by")
    for new_tokens, turn_seconds in _PEER_TURNS.items():
        queue, workload = asyncio.Lock(), Workload(new_tokens, steps=8)
        turn, slow = Turn(queue), replace(workload, steps=2)
        runs = {"omni_rl": run_ours(here, model, size.dtype, workload, turn)}
        if before:
            name = f"omni_rl in {before.folder.name}"
            runs[name] = run_ours(before, model, size.dtype, workload, turn)
        longer = Turn(queue, turn_seconds / 2)
        runs["omni_rl, unshared"] = run_ours(here, model, size.dtype, slow, longer, shared=False)
        if swift:
            longest = Turn(queue, turn_seconds)
            runs["ms-swift"] = run_swift(swift, model, replace(workload, steps=3), longest)
        # One GPU cannot hold them all, and goes on working while a process is stopped.
        if torch.cuda.is_available():
            results = [await run for run in runs.values()]
        else:
            results = await asyncio.gather(*runs.values())
        ours = results[0]
        for name, each in zip(runs, results, strict=True):
            print_row(
                new_tokens,
                name,
                f"{each.seconds:.2f}",
                f"{min(each.steps):.1f}-{max(each.steps):.1f}",
                ", ".join(f"{median(phase):.2f}" for phase in zip(*each.phases, strict=True)),
                f"{each.peak_bytes / 1e9:.2f}",
                f"{step_flops(size, workload) / each.seconds / rate:.0%}",
                f"{each.seconds / ours.seconds:.2f}x",
            )


async def whisper(here: Checkout) -> None:
    model, workload = WhisperOptions().build(), Workload(steps=2, whisper=True)
    model.files  # noqa: B018 (fetches the weights, since the runs are offline)
    queue = asyncio.Lock()
    runs = await asyncio.gather(
        run_ours(here, model.folder, "float32", replace(workload, steps=4), Turn(queue)),
        run_ours(here, model.folder, "float32", workload, Turn(queue, 2.0), shared=False),
    )
    print_header("whisper-tiny", "Step (s)", "Peak (GB)", "Slower by")
    for name, each in zip(("shared", "unshared"), runs, strict=True):
        ratio = each.seconds / runs[0].seconds
        print_row(name, f"{each.seconds:.2f}", f"{each.peak_bytes / 1e9:.2f}", f"{ratio:.1f}x")


async def scale(here: Checkout, model: Path, size: Size) -> None:
    usual, alone = Workload(steps=2), Turn(asyncio.Lock())
    base = await run_ours(here, model, size.dtype, usual, alone)

    def work(workload: Workload) -> float:
        return step_flops(size, workload) + attention_flops(size, workload)

    def show(name: str, workload: Workload, each: Measurement) -> None:
        print_row(
            name,
            f"{tokens(workload) / tokens(usual):.2f}x",
            f"{work(workload) / work(usual):.2f}x",
            f"{each.seconds:.2f} s, {each.seconds / base.seconds:.2f}x",
            f"{each.peak_bytes / 1e9:.2f} GB, {each.peak_bytes / base.peak_bytes:.2f}x",
        )

    print_header("Change", "Tokens", "Arithmetic", "Step", "Peak")
    show("none", usual, base)
    for field, values in _SCALING.items():
        for value in values:
            workload = replace(usual, **{field: value})
            measured = await run_ours(here, model, size.dtype, workload, alone)
            show(f"{field} = {value}", workload, measured)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one GRPO step.")
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--swift", type=Path, help="the Python of an environment with ms-swift")
    parser.add_argument("--only", choices=("comparison", "scaling", "whisper"))
    parser.add_argument("--before", type=Path, help="an earlier checkout, with its own .venv")
    parser.add_argument("--no-onednn", action="store_true", help="leave out AMD's faster product")
    arguments = parser.parse_args()
    size = SIZES[arguments.size]
    if arguments.size != "small" and not torch.cuda.is_available():
        raise SystemExit(f"--size {arguments.size} needs a GPU. `make bench` runs on a CPU.")
    if arguments.swift:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the comparison is on the CPU
    here, before = Checkout(onednn=not arguments.no_onednn), None
    if arguments.before:
        folder = arguments.before.resolve()
        before = replace(here, folder=folder, python=folder / ".venv/bin/python")
    on_gpu = torch.cuda.is_available()
    onednn = here.onednn and not on_gpu and prefers_onednn()
    rate = matmul_rate(size.dtype, onednn)
    device = torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    device += " with oneDNN" * onednn
    print(
        f"{device}, {torch.get_num_threads()} threads, {rate / 1e9:.0f} GFLOP/s in a large product"
    )
    with tempfile.TemporaryDirectory() as scratch:
        write_model(model := Path(scratch) / "model", size)
        if arguments.only in (None, "comparison"):
            asyncio.run(compare(here, before, model, size, arguments.swift, rate))
        if arguments.only in (None, "scaling"):
            asyncio.run(scale(here, model, size))
    if arguments.only in (None, "whisper") and arguments.size == "small":
        asyncio.run(whisper(here))


if __name__ == "__main__":
    main()
