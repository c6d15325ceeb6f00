"""--push_to_hub, against a stand-in for the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import launch, results, snapshot

from common.errors import UsageError


class Hub(BaseHTTPRequestHandler):
    def answer(self, body, status=200):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def do_GET(self):
        known = self.path.startswith("/api/models/me/model")
        self.answer({"id": "me/model", "private": self.server.private}, 200 if known else 404)

    def do_PUT(self):
        self.server.blobs[self.path.split("/")[-1]] = self.body()
        self.answer({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.path == "/api/repos/create":
            new = hub.private is None
            hub.private = (
                json.loads(body).get("private") or json.loads(body).get("visibility") == "private"
                if new
                else hub.private
            )
            self.answer({"url": f"{hub.url}/me/model"}, 200 if new else 409)
        elif "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            self.answer(
                {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
            )
        elif self.path.endswith("/objects/batch"):
            blobs = json.loads(body)["objects"]
            self.answer({"objects": [b | {"actions": {"upload": {"href": f"{hub.url}/{b['oid']}"}}} for b in blobs]})
        elif "/commit/" in self.path and hub.failing:
            self.answer({"error": "storage is full"}, 403)
        elif "/commit/" in self.path:
            for file in (json.loads(line)["value"] for line in body.splitlines()[1:]):
                hub.files[file["path"]] = hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
            self.answer({"commitUrl": f"{hub.url}/me/model/commit/0", "commitOid": "0"})
        else:
            self.answer({})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.private, server.failing = f"http://127.0.0.1:{server.server_port}", None, False
        server.blobs, server.files = {}, {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_failed_upload_loses_nothing_and_can_be_repeated(moe, hub, tmp_path):
    def push(flags, status):  # in a new process, because the library reads its address once
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "stand-in", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": None}
        return launch([*flags, "--push_to_hub", "me/model"], None, status, script=moe.script, env=env)

    hub.failing = True
    output = push(moe.flags(tmp_path), 1)
    assert "error: could not upload to me/model" in output and "Traceback" not in output
    assert results(tmp_path)["finished"] and hub.private is True and not hub.files
    before, hub.failing = snapshot(tmp_path), False
    assert b"push_to_hub" not in before["config.yaml"]

    hub.private = False
    assert "is public, which needs --public" in push(["--output_dir", tmp_path], 1) and not hub.files
    card = tmp_path / "model/README.md"
    card.write_bytes(card.read_bytes() + b"- Training: `https://me:secret@host/a.tar`\n")  # as a release wrote it
    before["model/README.md"] += b"- Training: `https://host/a.tar`\n"
    assert "uploaded the model" in push(["--output_dir", tmp_path, "--public"], 0)
    visible = {name: content for name, content in snapshot(tmp_path / "model").items() if not name.startswith(".")}
    assert hub.files == visible and snapshot(tmp_path) == before


def test_what_cannot_work_is_refused_before_training(moe, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for repo, message in [("a/b/c", "no name for a repository"), ("me/model", "HF_HUB_OFFLINE")]:
        with pytest.raises(UsageError, match=message):
            moe.run(tmp_path, "--push_to_hub", repo)
    assert snapshot(tmp_path) == {}
