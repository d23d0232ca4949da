"""A mock Hugging Face hub on loopback, with one repository whose commits are directories."""

import contextlib
import hashlib
import http.server
import json
import threading
from unittest import mock
from urllib.parse import urlsplit

from huggingface_hub import constants

REPOSITORY = "owner/model"


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # the directory of each commit
        self.references = {}  # the commit of each branch and tag
        self.download_error = None  # a status and an X-Error-Code

    def push(self, directory, reference="main"):
        commit = hashlib.sha1(str(directory).encode()).hexdigest()
        self.commits[commit] = directory
        self.references[reference] = commit
        return commit


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        match urlsplit(self.path).path.strip("/").split("/"):
            case ["api", "models", "owner", "model", *rest] if rest[:1] != ["tree"]:
                revision = rest[-1] if rest else "main"
                commit = hub.references.get(revision, revision)
                if commit not in hub.commits:
                    return self.send_content(404, headers={"X-Error-Code": "RevisionNotFound"})
                siblings = [{"rfilename": path.name} for path in hub.commits[commit].iterdir()]
                self.send_json({"id": REPOSITORY, "sha": commit, "siblings": siblings})
            case ["api", "models", "owner", "model", "tree", commit]:
                self.send_json(
                    [
                        {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0"}
                        for path in hub.commits[commit].iterdir()
                    ]
                )
            case ["owner", "model", "resolve", _, _] if hub.download_error:
                self.send_content(
                    hub.download_error[0], headers={"X-Error-Code": hub.download_error[1]}
                )
            case ["owner", "model", "resolve", commit, name]:
                content = (hub.commits[commit] / name).read_bytes()
                headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}
                self.send_content(200, content, headers)
            case _:
                self.send_content(401, headers={"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def send_json(self, value):
        self.send_content(200, json.dumps(value).encode())

    def send_content(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def use_hub(url, cache):
    """Return a context in which `huggingface_hub` connects to `url`, with no token."""
    return mock.patch.multiple(
        constants,
        ENDPOINT=url,
        HUGGINGFACE_CO_URL_TEMPLATE=url + "/{repo_id}/resolve/{revision}/{filename}",
        HF_HUB_CACHE=str(cache),
        HF_HUB_OFFLINE=False,
        HF_HUB_DISABLE_IMPLICIT_TOKEN=True,
        HF_HUB_DISABLE_TELEMETRY=True,
    )
