# The thinker of Qwen3-Omni-30B-A3B, a mixture of experts.
plugin: auto
path: Qwen/Qwen3-Omni-30B-A3B-Instruct
