# @package _global_
# LongVideoAgent's questions on whole TV episodes.
defaults:
  - override /env: video_agent

data:
  max_prompt_tokens: 12000
