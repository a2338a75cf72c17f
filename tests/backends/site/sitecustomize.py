"""On PYTHONPATH, gives each CPU shim to the processes that need it, Ray's workers among them."""

import gc
import importlib
import sys
from pathlib import Path


class _InstallShims:
    # By the module whose import is the cue.
    pending = {"megatron.core": "megatron_shim", "omni_rl.samplers.vllm_rank": "vllm_shim"}

    def find_spec(self, name, path=None, target=None):
        if shim := self.pending.pop(name, None):
            sys.path.append(str(Path(__file__).parents[3]))
            importlib.import_module(f"tests.support.{shim}").install()


# The tests' time goes into starting processes, and a fifth of an import into collecting garbage.
gc.set_threshold(100_000)
sys.meta_path.insert(0, _InstallShims())
