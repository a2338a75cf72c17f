"""A Hub on loopback that gives nothing, and a cache that holds what it once gave."""

import shutil
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

OUTAGES = ("429", "unreachable")


class _Busy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(429)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@contextmanager
def failing_hub(outage, home):
    """Yields the environment variables that point a new process at it, and at a cache in `home`."""

    def settings(port):
        address = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "NO_PROXY": "127.0.0.1"}
        cache = {"HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "0"}
        return address | cache

    if outage == "unreachable":
        with socket.socket() as bound:  # ours, and not listening
            bound.bind(("127.0.0.1", 0))
            yield settings(bound.getsockname()[1])
        return
    with HTTPServer(("127.0.0.1", 0), _Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield settings(server.server_port)
        finally:
            server.shutdown()


def cache_model(home, name, folder):
    """Put the files of `folder` in the cache as the model `name`, and return where they are."""
    repository = home / "hub" / f"models--{name.replace('/', '--')}"
    snapshot = shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    return snapshot
