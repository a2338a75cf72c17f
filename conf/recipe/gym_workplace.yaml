# @package _global_
# Tool use in Gym's workplace_assistant: LoRA on Qwen2.5-3B-Instruct. Give `env.python` and `data.path`.
defaults:
  - override /data: gym
  - override /model: qwen2_5_3b

env:
  config_paths: [resources_servers/workplace_assistant/configs/workplace_assistant.yaml]
algo:
  prompts_per_step: 16
learner:
  activation_checkpointing: true
  micro_batch_tokens: 16384
  lora:
    rank: 16
optim:
  lr: 1e-5
