# @package _global_
# vLLM, in processes of its own, with tensor, expert and data parallelism.

loss:
  importance_cap: 2.0 # vLLM and the learner round differently; a loss without this key goes without
