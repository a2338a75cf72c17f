# The thinker of Qwen2.5-Omni-7B.
plugin: auto
path: Qwen/Qwen2.5-Omni-7B
