"""A stand-in for the hub on the loopback address, which serves one folder as one repository."""

import hashlib
import json
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
from huggingface_hub import constants

REPOSITORY = "stand-in/tiny"
EVERYTHING = "*"


class StandInHub(ThreadingHTTPServer):
    """`faults` maps a file's name, or EVERYTHING, to a status, "reset" or "silence"."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.commit, self.faults, self.requests = folder, "a" * 40, {}, []
        self.names_the_commit_in_a_404 = True  # some mirrors do not, and then clients record no absence
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()

    def files(self):
        return {path.relative_to(self.folder).as_posix(): path for path in self.folder.rglob("*") if path.is_file()}


@contextmanager
def serving(folder, cache, monkeypatch):
    hub = StandInHub(folder)
    # What HF_ENDPOINT and HF_HUB_CACHE would have set when the client was imported.
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with closing(hub):
        yield hub


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        name, files = path.partition("/resolve/")[2].partition("/")[2], hub.files()
        fault = hub.faults.get(EVERYTHING) or hub.faults.get(name)
        commit = {"X-Repo-Commit": hub.commit}
        if fault == "silence":
            hub.closed.wait()
        elif fault == "reset":
            self.connection.close()
        elif fault:
            self._answer(fault)
        elif REPOSITORY not in path:
            self._answer(404, {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            under = path.partition("/tree/")[2].partition("/")[2]
            tree = [{"type": "file", "path": n, "size": p.stat().st_size, "oid": "0"} for n, p in files.items()]
            self._answer(200, body=json.dumps([entry for entry in tree if entry["path"].startswith(under)]).encode())
        elif path.startswith("/api/"):
            info = {"id": REPOSITORY, "sha": hub.commit, "siblings": [{"rfilename": name} for name in files]}
            self._answer(200, body=json.dumps(info).encode())
        elif name in files:
            body = files[name].read_bytes()
            self._answer(200, commit | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body)
        else:
            self._answer(404, commit | {"X-Error-Code": "EntryNotFound"} if hub.names_the_commit_in_a_404 else {})

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
