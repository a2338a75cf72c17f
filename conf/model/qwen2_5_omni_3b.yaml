# The thinker of Qwen2.5-Omni-3B.
plugin: auto
path: Qwen/Qwen2.5-Omni-3B
