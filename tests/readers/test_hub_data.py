"""A Hub id as --data, against a server on loopback that serves local folders as repositories."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import ROOT
from layouts import folder, wav
from test_archives import card


def commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    """The folder ROOT/NAME/REVISION is that revision of the data set me/NAME."""

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        pattern = r"(?:/api)?/datasets/me/(\w+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?"
        found = re.fullmatch(pattern, path)
        if not found or not (self.server.root / found[1]).is_dir():
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        name, action, wanted, inner = found.groups()
        revisions = [
            each for each in (self.server.root / name).iterdir() if (wanted or "main") in (each.name, commit(each.name))
        ]
        if not revisions:
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        root, sha = revisions[0], commit(revisions[0].name)
        entries = [self.entry(root, each) for each in sorted(root.rglob("*"))]
        if action == "resolve":
            if not (root / inner).is_file():
                return self.answer({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha})
            data = (root / inner).read_bytes()
            return self.answer(data, 200, {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'})
        if action == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.answer([entry for entry in entries if entry["path"] in paths])
        if action == "tree":
            if not (root / inner).is_dir():
                return self.answer({}, 404, {"X-Error-Code": "EntryNotFound"})
            deep = "recursive=true" in self.path.lower()
            below = [entry for entry in entries if entry["path"].startswith(os.path.join(inner, ""))]
            return self.answer([entry for entry in below if deep or os.path.dirname(entry["path"]) == inner])
        files = [{"rfilename": entry["path"]} for entry in entries if entry["type"] == "file"]
        return self.answer({"id": f"me/{name}", "sha": sha, "siblings": files})

    do_HEAD = do_POST = do_GET

    def entry(self, root, path):
        kind = "file" if path.is_file() else "directory"
        return {
            "type": kind,
            "path": str(path.relative_to(root)),
            "size": path.stat().st_size,
            "oid": commit(str(path)),
        }

    def answer(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            data, status = data[int(part[1]) : int(part[2]) + 1], 206
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def log_message(self, *_):
        pass


# A process of its own, because the libraries read the Hub's address when they are imported.
READER = """
import json, sys
import datasets
from common.errors import UsageError
from common.config import RunConfig
from readers.speech import read_utterances

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False  # both ask other servers
found = {}
for source in sys.argv[1:]:
    try:
        found[source] = [[u.split, u.text, len(u.open().read())] for u in read_utterances(RunConfig(), source)]
    except UsageError as error:
        found[source] = str(error)
print(json.dumps(found))
"""


def test_subsets_revisions_sound_and_causes(tmp_path):
    sound = wav(tmp_path)
    for revision in ("main", "v1"):
        subsets = card(en={"train": "en.parquet"}, de={"validation": "de.parquet"})
        root = folder(tmp_path / "hub/words" / revision, {"README.md": subsets})
        for subset in ("en", "de"):
            rows = {"audio": [{"bytes": sound, "path": "a.wav"}], "text": [f"{subset} {revision}"]}
            pq.write_table(pa.table(rows), root / f"{subset}.parquet")
    folder(tmp_path / "hub/files/main", {"train/a.wav": sound, "train/metadata.csv": "file_name,text\na.wav,loose\n"})
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root = tmp_path / "hub"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    readable = {
        "me/words:en": [["train", "en main", len(sound)]],
        "me/words:de@v1": [["val", "de v1", len(sound)]],
        "me/files": [["train", "loose", len(sound)]],
        "hf://datasets/me/words@v1/*.parquet": [[None, "de v1", len(sound)], [None, "en v1", len(sound)]],
        "hf://datasets/me/words/en.parquet": [[None, "en main", len(sound)]],
    }
    refused = {
        "hf://datasets/me/words/fr.parquet": "does not exist",
        "me/words": "several subsets. Name one of en, de, as in me/words:en",
        "me/words:en@v9": "has no revision v9",
        "me/absent": "nor a data set on the Hub",
    }
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
    hub |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    try:
        command = [sys.executable, "-c", READER, *readable, *refused]
        done = subprocess.run(command, cwd=ROOT, env=os.environ | hub, capture_output=True, text=True, timeout=200)
    finally:
        server.shutdown()
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert {source: found[source] for source in readable} == readable
    for source, message in refused.items():
        assert message in found[source]
