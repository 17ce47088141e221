"""A small Hugging Face hub on loopback, with one model whose commits are folders."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME = "owner/model"


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits, self.requests = {}, []
        self.failures = {}  # a status, by a pattern of the path
        self.env = {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(cache)}

    def push(self, folder):
        """Moves `main` to that folder's files."""
        self.main = hashlib.sha1(str(folder).encode()).hexdigest()
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        self.commits[self.main] = {str(p.relative_to(folder)): p.read_bytes() for p in paths}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        for pattern, status in hub.failures.items():
            if re.search(pattern, path):
                self._reply(status, {"X-Error-Code": "GatedRepo"} if status == 401 else {})
                return
        found = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(\w+)/(\w+)/?(.*))?", path)
        if not found:
            self._reply(404, {})
            return
        kind, revision, filename = found.groups()
        commit = hub.main if revision in (None, "main") else revision
        files = hub.commits[commit]
        if kind == "tree":
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)}
                for name, data in files.items()
            ]
            self._reply(200, {}, json.dumps(entries).encode())
        elif kind != "resolve":
            self._reply(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())
        elif filename in files:
            headers = {"X-Repo-Commit": commit, "ETag": f'"{_etag(files[filename])}"'}
            self._reply(200, headers, files[filename])
        else:
            self._reply(404, {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _reply(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def running_hub(cache):
    with Hub(cache) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
