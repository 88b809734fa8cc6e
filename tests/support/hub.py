"""A Hugging Face Hub on loopback, with one gated model whose weights come when the test says."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c0ffee00" * 5


class Hub(ThreadingHTTPServer):
    """A Hub with one model. Its API says that main is at `listed`, which a mirror may not hold."""

    def __init__(self, folder, token, listed=COMMIT):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.token = token
        self.listed = listed
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": url, "HF_HUB_DOWNLOAD_TIMEOUT": "200"}
        self.downloads = []
        self.release = threading.Event()
        self.failing = {}  # the status for each path that ends so
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self):
        self.release.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    """The routes of the Hub that huggingface_hub uses."""

    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        if self.headers["Authorization"] != f"Bearer {hub.token}":
            self._reply(401, b"", "GatedRepo")
        elif failing := [status for end, status in hub.failing.items() if path.endswith(end)]:
            self._reply(failing[0], b"")
        elif hub.listed != COMMIT and hub.listed in path:
            self._reply(404, b"")
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)}
                for name, data in hub.files.items()
            ]
            self._reply(200, json.dumps(tree).encode())
        elif path.startswith("/api/"):
            files = [{"rfilename": name} for name in hub.files]
            commit = COMMIT if COMMIT in path else hub.listed
            self._reply(200, json.dumps({"id": "m", "sha": commit, "siblings": files}).encode())
        elif name in hub.files:
            if self.command == "GET" and name.endswith(".safetensors"):
                hub.downloads.append(name)
                hub.release.wait(200)
            self._reply(200, hub.files[name])
        else:
            self._reply(404, b"", "EntryNotFound")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass

    def _reply(self, status, body, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": _etag(body), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _etag(data):
    return hashlib.sha1(data).hexdigest()
