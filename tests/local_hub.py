"""As much of the Hugging Face Hub as its client needs for one repository, `someone/model`, on loopback."""

import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from checkpoints import ARRAYS
from huggingface_hub import constants, hf_api

COMMIT = "c" * 40


def use_hub(address, cache, monkeypatch):
    """Points this process's client at a hub. Processes with one cache are as ranks on one host."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


class LocalHub(ThreadingHTTPServer):
    def __init__(self, root, monkeypatch):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.cache, self.gated, self.requests = root / "published", root / "cache", False, []
        self.downloads, self.download_s = [], 0.0  # the files that were sent whole, and how long each takes
        self.folder.mkdir()
        self.address = f"http://127.0.0.1:{self.server_port}"
        use_hub(self.address, self.cache, monkeypatch)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def publish(self, writer):
        return writer(self.folder, ARRAYS)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.answer(self.server)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body), "X-Repo-Commit": COMMIT}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def answer(self, hub):
        hub.requests.append(self.path)
        if "/someone/model/" not in self.path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        if "/tree/" in self.path:  # anyone may list a gated repository
            listing = [{"type": "file", "path": name, "size": len(data), "oid": ""} for name, data in files.items()]
            return 200, {}, json.dumps(listing).encode()
        if hub.gated:
            return (403, {}, b"") if hub.gated == "by a mirror" else (401, {"X-Error-Code": "GatedRepo"}, b"")
        if (data := files.get(self.path.rpartition("/")[2])) is None:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        if span := re.fullmatch(r"bytes=([0-9]+)-([0-9]+)", self.headers.get("Range", "")):
            return 206, {}, data[int(span[1]) : int(span[2]) + 1]
        if self.command == "GET":
            hub.downloads.append(self.path.rpartition("/")[2])
            time.sleep(hub.download_s)
        return 200, {"ETag": hashlib.sha1(data).hexdigest()}, data

    def log_message(self, *_):
        pass
