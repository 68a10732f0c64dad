"""A Hub on loopback for the real client to talk to. Each commit of a repository is a folder."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from huggingface_hub import constants

from kinoloom.families.common import hub


class Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.heads: dict[str, str] = {}
        self.folders: dict[str, Path] = {}
        self.requests = 0
        self.step_data: set[str] = set()
        """The name of each file that was downloaded."""

    def publish(self, repo_id: str, folder: Path) -> str:
        """Make `folder` the newest commit of a repository, and return that commit."""
        commit = self.heads[repo_id] = hashlib.sha1(f"{repo_id}{folder}".encode()).hexdigest()
        self.folders[commit] = folder
        hub._download.cache_clear()  # as in a later process
        return commit

    @property
    def weights(self) -> set[str]:
        return {name for name in self.step_data if name.endswith((".safetensors", ".pth"))}


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests += 1
        route = r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)"
        match = re.fullmatch(route, self.path.partition("?")[0])
        if not match or match[1] not in self.server.heads:
            return self._reply(b"", 404, **{"X-Error-Code": "RepoNotFound"})
        repo_id, verb, revision, name = match.groups()
        commit = self.server.heads[repo_id] if revision == "main" else revision
        folder = self.server.folders[commit]
        if verb == "revision":
            return self._reply(json.dumps({"id": repo_id, "sha": commit}).encode())
        if verb == "tree":
            entries = [
                {"type": "file", "path": str(file.relative_to(folder)), "size": file.stat().st_size, "oid": _oid(file)}
                for file in folder.rglob("*")
                if file.is_file()
            ]
            return self._reply(json.dumps(entries).encode())
        self.server.step_data.add(name)
        return self._reply((folder / name).read_bytes(), ETag=_oid(folder / name), **{"X-Repo-Commit": commit})

    def do_HEAD(self) -> None:
        self.do_GET()

    def _reply(self, body: bytes, status: int = 200, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_) -> None:
        pass


def _oid(file: Path) -> str:
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextmanager
def serving(monkeypatch, cache: Path) -> Iterator[Hub]:
    """Point the client at a new hub, with an empty cache and no token."""
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
            hub._download.cache_clear()
