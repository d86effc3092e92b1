"""The part of the Hugging Face Hub's HTTP API that uploading and reading a file use, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import unquote

TOKEN, COMMIT = "test-token", "c" * 40


@dataclass
class MockRepository:
    private: bool
    files: dict = field(default_factory=dict)


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        is_authorized = self.headers["Authorization"] == f"Bearer {TOKEN}"
        if self.command == "PUT":  # a presigned URL of the LFS storage
            self.server.blobs[hashlib.sha256(body).hexdigest()] = body
            return self.send_json({})
        if path == "/api/repos/create":
            return self.create_repository(json.loads(body)) if is_authorized else self.send_json({}, 401)
        if not (match := re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/.]+)(?:\.git)?/?([^/]*)/?(.*)", path)):
            return self.send_json({}, 404, {"X-Error-Code": "RepoNotFound"})
        name, route, argument = match.groups()
        if status := self.server.next_statuses.pop(route, None):
            return self.send_json({}, status)
        repository = self.server.repositories.get(name)
        if repository is None or (not is_authorized and (repository.private or route == "commit")):
            return self.send_json({}, 404 if is_authorized else 401, {"X-Error-Code": "RepoNotFound"})
        if route in ("", "revision"):
            return self.send_json({"id": name, "private": repository.private, "sha": COMMIT})
        handlers = {
            "tree": self.list_directory,
            "resolve": self.send_file,
            "preupload": self.choose_upload_mode,
            "info": self.create_lfs_batch,
            "commit": self.commit_files,
        }
        return handlers[route](repository.files, argument.partition("/")[2], body)

    do_POST = do_PUT = do_GET

    def create_repository(self, settings):
        name = f"{settings['organization']}/{settings['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, MockRepository(settings.get("visibility") == "private"))
        self.send_json({"url": f"{self.server.url}/datasets/{name}"}, status)

    def list_directory(self, files, directory, _):
        entries = [
            {
                "type": "file" if str(path) in files else "directory",
                "path": str(path),
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }
            for name, content in files.items()
            for path in (PurePosixPath(name), *PurePosixPath(name).parents[:-1])
            if path.parent == PurePosixPath(directory)
        ]
        if directory and not entries:
            return self.send_json({}, 404, {"X-Error-Code": "EntryNotFound"})
        return self.send_json(list({entry["path"]: entry for entry in entries}.values()))

    def send_file(self, files, name, _):
        if name not in files:
            return self.send_json({}, 404, {"X-Error-Code": "EntryNotFound"})
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        content = files[name][int(match[1]) : int(match[2]) + 1] if match else files[name]
        self.server.downloaded_bytes += len(content)
        return self.send_body(content, 206 if match else 200)

    def choose_upload_mode(self, _, __, body):
        paths = [file["path"] for file in json.loads(body)["files"]]
        self.send_json({"files": [{"path": path, "uploadMode": "lfs", "shouldIgnore": False} for path in paths]})

    def create_lfs_batch(self, _, __, body):
        actions = {"upload": {"href": f"{self.server.url}/lfs"}}
        self.send_json({"objects": [entry | {"actions": actions} for entry in json.loads(body)["objects"]]})

    def commit_files(self, files, _, body):
        if self.server.commit_status == 200:
            operations = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "lfsFile"]
            files |= {operation["path"]: self.server.blobs[operation["oid"]] for operation in operations}
        commit = {"commitOid": COMMIT, "commitUrl": f"{self.server.url}/datasets/user/repo/commit/{COMMIT}"}
        self.send_json(commit, self.server.commit_status)

    def send_json(self, value, status=200, headers=None):
        self.send_body(json.dumps(value).encode(), status, headers)

    def send_body(self, content, status, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mock_hub():
    """Yield the server. Its `repositories` map `USER/REPO` to a `MockRepository` of datasets."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _HubHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.repositories, server.blobs, server.downloaded_bytes, server.commit_status = {}, {}, 0, 200
        server.next_statuses = {}  # by route: the error status of its next request
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
