"""A stand-in for the Hugging Face hub on a loopback port. It serves the folders `ROOT/ORG/NAME[@REVISION]`."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(?:/(?P<kind>revision|tree)/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<file>.+)")


class HubServer(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # the files whose content was asked for
        self.gated = set()  # repositories that can be listed, and not read
        self.cut = set()  # files of which only half arrives
        self.status = None  # of every answer, if set
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def commits(self, name):
        """Each folder of a repository, under its revision and under its commit."""
        folders = [path for path in self.root.glob(f"{name}*") if path.name.partition("@")[0] == name.split("/")[1]]
        revisions = {unquote(folder.name.partition("@")[2]) or "main": folder for folder in folders}
        return revisions | {_digest(folder.name.encode()): folder for folder in folders}


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        request = _API.fullmatch(path) or _FILE.fullmatch(path)
        if hub.status or not request:
            return self.answer(hub.status or 404)
        if not (commits := hub.commits(request["name"])):
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if not (folder := commits.get(unquote(request["revision"] or "main"))):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        commit = _digest(folder.name.encode())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if request["kind"] == "tree":
            entries = [
                {"type": "file", "path": n, "size": len(data), "oid": _digest(data)} for n, data in files.items()
            ]
            return self.answer(200, content=json.dumps(entries).encode())
        if request["kind"] != "resolve":
            return self.answer(200, content=json.dumps({"id": request["name"], "sha": commit}).encode())
        if request["name"] in hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if (name := unquote(request["file"])) not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        hub.sent += [name] if self.command == "GET" else []
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(name.encode() + files[name])}"'}
        return self.answer(200, headers, files[name], is_cut=name in hub.cut)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers=None, content=b"", is_cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content[: len(content) // 2] if is_cut else content)

    def log_message(self, *_):
        pass
