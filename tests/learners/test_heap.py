import platform
import subprocess
import sys

import pytest

# In a process of its own, whose heap no other test has shaped.
SCRIPT = """
import psutil
from omni_rl.learners.heap import HeapCache

cache = HeapCache()
for megabytes in (100, 130, 130, 300):
    batch = b"x" * (megabytes << 20)
    del batch
    cache.after_update()
    print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's malloc")
def test_freed_memory_is_kept_until_the_process_grows():
    first, *kept, last = map(int, subprocess.check_output([sys.executable, "-c", SCRIPT]).split())
    assert min(kept) >= first > 100 and last < first - 90
