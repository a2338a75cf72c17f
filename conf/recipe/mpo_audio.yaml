# @package _global_
# MPO with LoRA on Qwen2.5-Omni-3B, for one GPU. Give the file that `pairs` wrote as `data.path`.
defaults:
  - lora_1gpu
  - override /algo: mpo
  - override /data: preference

algo:
  prompts_per_step: 128
data:
  validation_size: 0.01
model:
  freeze: [audio, vision]
optim:
  betas: [0.9, 0.98]
  weight_decay: 0.1
  schedule: cosine
run:
  eval_every: 25
