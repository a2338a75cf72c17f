"""A Hub that answers 429 or not at all. Its client reads its settings once a process."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

SCRIPT = """
from omni_rl.core.errors import UserError
from omni_rl.core.hub import locate
print(locate("acme/cached", "model", ["*.json"]))
try:
    locate("acme/absent", "dataset")
except UserError as error:
    print(error)
"""


class Busy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(429)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize("answers", [True, False], ids=["429", "unreachable"])
def test_the_cache_is_used_or_the_download_is_named(tmp_path, answers):
    repository = tmp_path / "hub" / "models--acme--cached"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
        }
        settings |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub")}
        if answers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        else:
            server.server_close()
        command = [sys.executable, "-c", SCRIPT]
        output = subprocess.check_output(command, env=os.environ | settings, text=True, timeout=120)
        if answers:
            server.shutdown()
    assert output.splitlines()[0] == str(snapshot)
    assert "hf download acme/absent --repo-type dataset" in output
