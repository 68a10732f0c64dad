"""Stores on loopback: moto, SeaweedFS, and an HTTP server that fails when told to."""

import hashlib
import json
import logging
import math
import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

KEY, SECRET, BUCKET = "test-key", "test-secret-0123", "clips"


class Store(NamedTuple):
    url: str
    """The bucket."""
    env: dict[str, str]
    """What a process needs to reach it, and to look nowhere else for credentials."""

    def client(self):
        import botocore.session
        from botocore.config import Config

        return botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"),
        )

    def upload(self, folder: Path, prefix: str) -> str:
        with closing(self.client()) as client:
            for path in sorted(path for path in folder.rglob("*") if path.is_file()):
                client.put_object(Bucket=BUCKET, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
        return f"{self.url}/{prefix}"


def store_at(endpoint: str) -> Store:
    env = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GCSFS_NO_TELEMETRY": "true",  # or gcsfs may ask a metadata server where it is running
        "NO_GCE_CHECK": "true",
        "no_proxy": "127.0.0.1",
    }
    return Store(f"s3://{BUCKET}", env)


@contextmanager
def moto() -> Iterator[Store]:
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        store = store_at(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        store.client().create_bucket(Bucket=BUCKET)
        yield store
    finally:
        server.stop()


@contextmanager
def seaweed(folder: Path) -> Iterator[Store]:
    """A SeaweedFS server that keeps its data in `folder`. The program is `$WEED`, or `weed` on the path."""
    weed = os.environ.get("WEED") or shutil.which("weed")
    assert weed, "weed was not found; install seaweedfs from conda-forge, and put it on PATH or set WEED."
    (folder / "data").mkdir(parents=True)
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
    command = [weed, "server", f"-dir={folder / 'data'}", "-ip=127.0.0.1", "-s3", f"-s3.config={folder / 's3.json'}"]
    command += ["-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-volume.minFreeSpace=0"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    store = store_at(f"http://127.0.0.1:{ports['s3.port']}")
    with (folder / "log").open("wb") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            _await_writes(store, server, folder / "log")
            yield store
        finally:
            server.kill()
            for port in ports.values():  # it also listens on a socket file for each, which a kill leaves behind
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink(missing_ok=True)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _await_writes(store: Store, server: subprocess.Popen, log: Path) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    client, deadline = store.client(), time.monotonic() + 90
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            client.delete_object(Bucket=BUCKET, Key="ready")
            return
        time.sleep(0.3)
    raise AssertionError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@dataclass
class Site:
    """A folder over HTTP. It answers GET and HEAD as S3 does, so it also serves as a bucket that can go wrong."""

    folder: Path
    url: str = ""
    ranges: bool = True
    fault: Callable[[BaseHTTPRequestHandler], int | str | None] = lambda request: None
    """For each request: a status, "stall", "cut", "drop" or nothing."""
    requests: list[str] = field(default_factory=list)
    sent: int = 0


@contextmanager
def http(folder: Path) -> Iterator[Site]:
    site, closed = Site(folder), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            site.requests.append(self.path)
            fault = site.fault(self)
            status, headers, body = (fault, {}, b"") if isinstance(fault, int) else _answer(site, self)
            self.close_connection = isinstance(fault, str)
            if fault == "drop":
                return
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                site.sent += len(body)
                self.wfile.write(body[: len(body) // 2] if self.close_connection else body)
            if fault == "stall":
                closed.wait(30)

        do_HEAD = do_GET

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.request_queue_size, server.handle_error = 64, lambda *_: None  # clients hang up on purpose
        server.server_bind()
        server.server_activate()
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield site
        finally:
            closed.set()
            server.shutdown()


def _answer(site: Site, request: BaseHTTPRequestHandler) -> tuple[int, dict[str, object], bytes]:
    url = urlsplit(request.path)
    # Google's API has the same objects at longer paths, and their sizes and versions as JSON.
    bucket, google, name = url.path.removeprefix("/download").removeprefix("/storage/v1/b").partition("/o/")
    path = site.folder / unquote(f"{bucket}/{name}" if google else url.path).lstrip("/")
    if not path.is_file():
        return 404, {}, b""
    data = path.read_bytes()
    tag = hashlib.md5(data).hexdigest()
    if google and "alt=media" not in url.query:
        described = {"kind": "storage#object", "name": unquote(name), "size": str(len(data)), "md5Hash": tag}
        return 200, {"Content-Type": "application/json"}, json.dumps(described).encode()
    if not (site.ranges and request.headers["Range"]):
        return 200, {"ETag": f'"{tag}"'}, data
    first, _, last = request.headers["Range"].removeprefix("bytes=").partition("-")
    start, end = int(first), min(int(last or len(data)) + 1, len(data))
    if start >= len(data):
        return 416, {"ETag": f'"{tag}"', "Content-Range": f"bytes */{len(data)}"}, b""
    return 206, {"ETag": f'"{tag}"', "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]


@dataclass
class Gate:
    """A relay in front of a store, which counts the bytes that pass, and can cut a transfer or turn everyone away."""

    store: Store
    """The store, as reached through the relay."""
    closed: bool = False
    passed: Counter[str] = field(default_factory=Counter)
    """The bytes that have gone `up` and `down`."""
    cut_at: dict[str, int] = field(default_factory=dict)
    """The count, in either direction, at which one connection is to break."""


@contextmanager
def gated(store: Store) -> Iterator[Gate]:
    target = urlsplit(store.env["AWS_ENDPOINT_URL"])

    def relay(source: socket.socket, sink: socket.socket, direction: str) -> None:
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and not gate.closed:
                gate.passed[direction] += len(data)
                if gate.passed[direction] > gate.cut_at.get(direction, math.inf) and gate.cut_at.pop(direction, None):
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((target.hostname, target.port)) as server:
                for end in (server, self.request):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=(server, self.request, "down"), daemon=True).start()
                relay(self.request, server, "up")

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Handler) as listener:
        gate = Gate(store_at(f"http://127.0.0.1:{listener.server_address[1]}"))
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield gate
        finally:
            listener.shutdown()
