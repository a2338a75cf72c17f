# @package _global_
# gym_workplace with math_with_judge beside it, in the file's order, which is the blend.
defaults:
  - gym_workplace

env:
  config_paths:
    - resources_servers/math_with_judge/configs/math_with_judge.yaml
    - resources_servers/workplace_assistant/configs/workplace_assistant.yaml
data:
  shuffle: false
