"""How much of a short run's gain does stock transformers find in its export?

python benchmarks/small_updates.py RUNS_FOLDER

SmolLM2's weights are stored in bf16, as Qwen's are. It learns to put sums in answer tags.
"""

import json
import sys
from itertools import product
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import omni_rl

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Add."
LORA = ["learner.lora.rank=16", "optim.lr=1e-5", "run.steps=12"]
RUNS = {
    "LoRA, 12 steps": LORA,
    "All weights, 20 steps": ["run.steps=20"],
    "LoRA, 12 steps, computed in bf16": [*LORA, "model.dtype=bfloat16"],
}
ROWS = [
    {"prompt": f"{a}+{b}?", "completion": f"<answer>{a + b}</answer>"}
    for a, b in product(range(10), repeat=2)
]
HELD_OUT = ROWS[::7]


@torch.no_grad()
def loss(model: Any) -> float:
    """Nats for each token of the held-out replies."""
    tokenizer, losses = AutoTokenizer.from_pretrained(BASE), []
    for row in HELD_OUT:
        turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].float()
        losses.append(-logits.log_softmax(1)[range(len(reply)), reply])
    return float(torch.cat(losses).mean())


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"train": [r for r in ROWS if r not in HELD_OUT], "dev": HELD_OUT}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = [f"model.path={BASE}", "algo=sft", "algo.prompts_per_step=2", "run.eval_every=0"]
    common += ["data=chat", f"data.path={folder}/train.jsonl", f"data.system={SYSTEM}"]
    common += [f"data.validation_path={folder}/dev.jsonl", "sampler.max_new_tokens=1"]
    load = AutoModelForCausalLM.from_pretrained
    bases = {dtype: loss(load(BASE, dtype=dtype)) for dtype in (torch.float32, torch.bfloat16)}
    print("| Run | Validation loss | Export | With `dtype=bfloat16` | Adapter, fp32 | bf16 |")
    print("|---|---|---|---|---|---|")
    for number, (name, words) in enumerate(RUNS.items()):
        run = omni_rl.train(*common, *words, f"run.dir={folder}/{number}")
        before = json.loads((run.dir / "start.json").read_text())["val/loss"]
        after = run.metrics[-1]["val/loss"]
        last = f"checkpoint={run.dir}/checkpoints/best"
        halved = omni_rl.export(last, f"to={run.dir}/halved", "dtype=bfloat16")
        shipped = [load(run.model), load(halved)]
        if (adapter := run.dir / "adapter").is_dir():
            shipped += [PeftModel.from_pretrained(load(BASE, dtype=d), adapter) for d in bases]
        gains = (bases[model.dtype] - loss(model) for model in shipped)
        kept = " | ".join(f"{gain / (before - after):.0%}" for gain in gains)
        print(f"| {name} | {before:.3f} to {after:.3f} | {kept} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
