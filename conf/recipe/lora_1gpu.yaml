# @package _global_
# LoRA on Qwen2.5-Omni-3B, for one GPU. Add your own `data=`.
defaults:
  - override /model: qwen2_5_omni_3b
  - override /learner: torch
  - override /sampler: torch
  - override /cluster: local

learner:
  activation_checkpointing: true
  lora:
    rank: 16
optim:
  lr: 1e-5 # adapters want about ten times the rate of full training
