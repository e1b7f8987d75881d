"""A stand-in for the Hugging Face hub on loopback: one server for the API, and another that stores large files."""

import hashlib
import json
import os
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote

REPO = "owner/repo"


@dataclass
class Request:
    server: str
    method: str
    path: str
    headers: dict


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        hub.requests.append(Request(self.server.role, self.command, unquote(self.path), dict(self.headers)))
        faults = hub.faults[self.server.role]
        (faults.pop(0) if faults else getattr(Handler, self.server.role))(self)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_at])

    def api(self):
        hub = self.server.hub
        if self.path == f"/api/models/{REPO}/revision/main":
            info = {"sha": hub.commit, "siblings": [{"rfilename": name} for name in hub.files]}
            return self.reply(200, json.dumps(info).encode())
        name = unquote(self.path).removeprefix(f"/{REPO}/resolve/{hub.commit}/")
        if name not in hub.files:
            return self.reply(404)
        data = hub.files[name]
        headers = {"X-Repo-Commit": hub.commit}
        if hub.etag is not None:
            return self.reply(200, data, headers | ({"ETag": hub.etag} if hub.etag else {}))
        if not is_large(name):
            return self.reply(200, data, headers | {"ETag": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()})
        headers |= {"X-Linked-Size": len(data), "X-Linked-ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        return self.reply(302, headers=headers | {"Location": f"{hub.urls['storage']}/{quote(name)}"})

    def storage(self, cut_at=None):
        data = self.server.hub.files[unquote(self.path)[1:]]
        first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
        first, last = int(first), min(int(last or len(data)), len(data) - 1)
        if first > last:
            return self.reply(416)
        headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"} if "Range" in self.headers else {}
        self.server.hub.bytes_sent += last + 1 - first
        self.reply(206 if headers else 200, data[first : last + 1], headers, cut_at)


class MockHub:
    def __init__(self):
        self.commit = "c" * 40
        self.files = {}
        self.requests = []
        self.bytes_sent = 0  # of large files
        self.etag = None  # for every file, in place of its hash
        self.faults = {"api": [], "storage": []}  # functions of a Handler that answer the next requests instead
        self.servers = {role: ThreadingHTTPServer(("127.0.0.1", 0), Handler) for role in self.faults}
        self.urls = {role: f"http://127.0.0.1:{server.server_port}" for role, server in self.servers.items()}
        for role, server in self.servers.items():
            server.hub, server.role = self, role
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def secure(self, role, certificate, key):
        """Turns a server to HTTPS, and gives its new address."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.servers[role].socket = context.wrap_socket(self.servers[role].socket, server_side=True)
        self.urls[role] = self.urls[role].replace("http:", "https:")
        return self.urls[role]

    def close(self):
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def sent_to(self, role):
        return [request for request in self.requests if request.server == role]

    def adopt(self, monkeypatch, home):
        """Makes this the only hub that the program knows, and `home` its only cache."""
        for name in list(os.environ):
            if name.upper().startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.upper().endswith("_PROXY"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", self.urls["api"])
        monkeypatch.setenv("HF_HOME", str(home))
