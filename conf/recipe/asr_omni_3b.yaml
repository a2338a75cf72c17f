# @package _global_
# GRPO on word error rate: LoRA on Qwen2.5-Omni-3B, for one GPU. Give a manifest as `data.path`.
defaults:
  - lora_1gpu
  - override /data: asr

sampler:
  max_new_tokens: 256 # enough for 30 s of fast English
  temperature: 0.7
run:
  steps: 200
  eval_every: 25
