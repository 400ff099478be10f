"""hf:// through the real huggingface_hub, against a stand-in hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.cli import codes, in_subprocess, report, saved
from support.tensors import gaussian
from support.writers import modelopt_nvfp4

pytestmark = pytest.mark.usefixtures("workdir")

COMMIT = "a" * 40
NO_WAITS = "import time; time.sleep = lambda _: None"
GATED = "Access to model org/model is restricted and you are not in the authorized list"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files = {path.name: path.read_bytes() for path in self.server.folder.iterdir()}
        self.server.paths.append(self.path)
        status, body, more = 200, b"", {}
        kind, prefix = self.server.kind, "/datasets" * (self.server.kind == "datasets")
        first_time = (self.command, self.path) not in self.server.seen
        self.server.seen.add((self.command, self.path))
        if self.server.busy and first_time:
            status, more = self.server.busy.pop(0), {"Retry-After": 0}
        elif self.server.gated and "/resolve/" in self.path:
            status, more = 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": GATED}
        elif re.match(rf"/api/{kind}/org/model(/revision/v1)?(\?|$)", self.path):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode()
        elif (
            name := re.sub(f"^{prefix}/org/model/resolve/({COMMIT}|main|v1)/", "", self.path)
        ) in files:
            body = files[name]
        else:
            status = 404
        etag = hashlib.sha256(body).hexdigest()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and status == 200:
            status, body = 206, body[int(span[1]) : int(span[2]) + 1]
        self.send_response(status)
        for header in (
            ("Content-Length", len(body)),
            ("ETag", f'"{etag}"'),
            ("X-Repo-Commit", COMMIT),
            *more.items(),
        ):
            self.send_header(*map(str, header))
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(workdir):
    saved("m/model.safetensors", modelopt_nvfp4("w.weight", gaussian(2048, 2048)))
    Path("m/config.json").write_text('{"quantization_config": {"quant_method": "modelopt"}}')
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.sent, server.paths = workdir / "m", 0, []
    server.kind, server.gated, server.busy, server.seen = "models", False, [], set()
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(workdir / "cache"),
        "HF_HUB_CACHE": str(workdir / "cache" / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_TOKEN": "",
        "NO_PROXY": "127.0.0.1",
    }
    server.fpq = lambda *args, **more: in_subprocess(*args, before=NO_WAITS, env=environment | more)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_inspect_and_size_fetch_only_headers_and_configuration(hub):
    for command in ("inspect", "size"):
        assert json.loads(hub.fpq(command, "hf://org/model@v1", "--json").stdout) == report(
            command, "m"
        )
    assert "/revision/v1" in hub.paths[0]
    assert hub.sent < Path("m/model.safetensors").stat().st_size / 5


@pytest.mark.exhaustive
def test_stats_downloads_once(hub):
    for location in ("hf://org/model", "hf://models/org/model/model.safetensors"):
        assert json.loads(hub.fpq("stats", location, "--json").stdout) == report("stats", "m")
    assert hub.sent < 1.2 * Path("m/model.safetensors").stat().st_size
    offline = hub.fpq("inspect", "hf://org/model", "--json", HF_HUB_OFFLINE="1")
    assert json.loads(offline.stdout) == report("inspect", "m")

    hub.shutdown()
    hub.server_close()
    unreached = json.loads(hub.fpq("stats", "hf://org/model", "--json").stdout)
    assert unreached["tensors"] == report("stats", "m")["tensors"]
    assert codes(unreached) == ["hub-cache", "no-original"]
    assert "it is not in the cache" in hub.fpq("stats", "hf://org/other").stderr


def test_a_dataset_on_a_busy_hub(hub):
    hub.kind, hub.busy = "datasets", [429, 503] * 4
    done = hub.fpq("stats", "hf://datasets/org/model", "--json")
    assert json.loads(done.stdout or "null") == report("stats", "m"), done.stderr
    assert len(hub.busy) < 6


def test_a_gated_model_keeps_the_hubs_message(hub):
    hub.gated = True
    done = hub.fpq("inspect", "hf://org/model")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert GATED in done.stderr


def test_a_missing_model_is_a_short_error(hub):
    for location, cause in (("hf://org/absent", "cannot fetch it"), ("hf://org", "hf://org/model")):
        done = hub.fpq("inspect", location)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert cause in done.stderr


def test_a_missing_extra_gives_the_install_command():
    done = in_subprocess(
        "inspect", "hf://org/model", before="sys.modules['huggingface_hub'] = None"
    )
    assert (done.returncode, done.stderr) == (
        2,
        "error: hf:// needs huggingface_hub. Run: pip install huggingface_hub\n",
    )
