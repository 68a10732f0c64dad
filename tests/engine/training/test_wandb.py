"""Logging in to Weights & Biases, with its own client and a stand-in server on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import kinoloom
from tests.support import run_command, write_clips, write_recipe


@pytest.fixture
def server():
    """Answers each request with its `status`, and counts them in `requests`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            server.requests += 1
            viewer = {"id": "1", "username": "ada", "entity": "ada", "flags": "{}", "teams": {"edges": []}}
            answer = {"data": {"viewer": viewer}} if server.status == 200 else {"errors": [{"message": "no such key"}]}
            body = json.dumps(answer).encode()
            self.send_response(server.status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.requests = 401, 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(server, tmp_path):
    """That of a user who has never logged in, and whose client knows no other server."""
    own = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_ERROR_REPORTING": "false"}
    own |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")}
    own |= {"NETRC": str(tmp_path / "netrc"), "no_proxy": "127.0.0.1"}
    return {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")} | own


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path, write_clips(tmp_path / "clips", 1), train={"wandb_project": "trial"})


@pytest.mark.parametrize("key", [{}, {"WANDB_API_KEY": "a" * 40}], ids=["no key", "a refused key"])
def test_without_a_login_nothing_is_scanned_or_cached(recipe, server, environment, key):
    result = run_command("train", recipe, env=environment | key, stdin=subprocess.DEVNULL)
    assert result.returncode and "Traceback" not in result.stderr
    assert "needs a login" in result.stderr and "WANDB_MODE=offline" in result.stderr
    assert bool(server.requests) == bool(key)
    assert not (recipe.parent / "runs").exists() and not (recipe.parent / ".kinoloom").exists()


def test_an_accepted_key_logs_in(server, environment):
    server.status = 200
    program = "from kinoloom.engine.training.metrics import log_in_to_wandb; log_in_to_wandb()"
    subprocess.run(
        [sys.executable, "-c", program], env=environment | {"WANDB_API_KEY": "a" * 40}, check=True, timeout=120
    )
    assert server.requests


def test_a_missing_client_is_named(recipe, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(kinoloom.KinoloomError, match="pip install wandb"):
        kinoloom.train(recipe)
