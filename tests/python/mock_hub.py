"""A stand-in for Hugging Face on loopback, which can be told to misbehave."""

import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "owner/model"
PAGE_LENGTH = 3


@dataclass
class Request:
    path: str
    start: int
    end: int | None  # of the range, which includes it
    authorization: str | None
    time: float


def describe(path, data):
    entry = {"type": "file", "path": path, "size": len(data)}
    if path.endswith((".gguf", ".safetensors")):
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return {**entry, "oid": "0" * 40, "lfs": large}
    return {**entry, "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, code, body=b"", cut=None, **headers):
        self.send_response(code)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def send_file(self, name, start):
        hub, data = self.server, self.server.files[name]
        if self.command == "HEAD":
            entry = describe(name, data)
            facts = {"ETag": f'"{entry.get("lfs", entry)["oid"]}"', "X-Repo-Commit": hub.commit}
            self.reply(200, data, **facts)
        elif start:
            span = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"}
            self.reply(206, data[start:], **span)
        else:
            self.reply(200, data)

    def send_listing(self, url):
        hub = self.server
        first = int(parse_qs(url.query).get("cursor", [0])[0])
        entries = [{"type": "directory", "path": "folder.gguf", "size": 0, "oid": "0" * 40}]
        entries += [hub.describe(path, data) for path, data in hub.files.items()]
        last = first + PAGE_LENGTH
        link = {"Link": f'<{hub.url}{url.path}?cursor={last}>; rel="next"'}
        self.reply(200, json.dumps(entries[first:last]).encode(), **link if entries[last:] else {})

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        start, end = re.fullmatch(
            r"bytes=(\d+)-(\d*)", self.headers["Range"] or "bytes=0-"
        ).groups()
        span = int(start), int(end) if end else None
        request = Request(unquote(url.path), *span, self.headers["Authorization"], time.monotonic())
        hub.requests.append(request)
        file = re.fullmatch(f"/{REPOSITORY}/resolve/(?:{hub.commit}|main)/(.*)", request.path)
        if file and file[1] in hub.files:
            hub.downloads.append((file[1], request.start))
            (hub.faults.pop(0) if hub.faults else Handler.send_file)(self, file[1], request.start)
        elif hub.api_fault:
            hub.api_fault(self)
        elif request.path == f"/api/models/{REPOSITORY}/revision/main":
            self.reply(200, json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode())
        elif request.path == f"/api/models/{REPOSITORY}/tree/{hub.commit}":
            self.send_listing(url)
        else:
            self.reply(404, b"no such page")

    do_HEAD = do_GET


class MockHub(ThreadingHTTPServer):
    """`faults` holds functions that answer the next downloads in place of `Handler.send_file`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "1" * 40
        self.files = {}
        self.describe = describe
        self.faults = []
        self.api_fault = None
        self.requests = []
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is part of several tests."""
