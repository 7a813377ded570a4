"""Hub ids, against the client's cache and a hub on the loopback address."""

import http.server
import json
import threading

from safetensors.numpy import load_file

import tformer
from tests.helpers import LAUNCH, assert_trees_close, run
from tests.interop.samples import sample

COMMIT = "a" * 40


def hub_for(folder):
    """Holds one commit of `someone/tiny`, but says that `main` has moved on to another."""
    listing = [
        {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": COMMIT}
        for path in folder.iterdir()
    ]
    answers = {
        "/someone/tiny/resolve/main/config.json": (folder / "config.json").read_bytes(),
        "/api/models/someone/tiny/revision/main": b'{"id": "tiny", "sha": "%s"}' % (b"b" * 40),
        f"/api/models/someone/tiny/tree/{COMMIT}": json.dumps(listing).encode(),
    }
    for path in folder.iterdir():
        answers[f"/someone/tiny/resolve/{COMMIT}/{path.name}"] = path.read_bytes()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = answers.get(self.path.split("?")[0], b"")
            self.send_response(200 if body else 404)
            headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": hash(body)}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD = do_GET

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)


def test_the_weights_come_from_the_commit_of_the_config(letters, tmp_path):
    tformer.export(sample("llama", letters), tmp_path / "served")
    with hub_for(tmp_path / "served") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = [f"HF_ENDPOINT=http://127.0.0.1:{hub.server_port}", "no_proxy=127.0.0.1"]
        settings += [f"HF_HOME={tmp_path}/hf", "HF_HUB_OFFLINE=0", "HF_HUB_DISABLE_TELEMETRY=1"]
        flags = "--checkpoint=someone/tiny", f"--output={tmp_path}/fetched"
        result = run(["env", *settings, *LAUNCH, "export", *flags])
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    served, fetched = (tmp_path / name / "model.safetensors" for name in ("served", "fetched"))
    assert_trees_close(load_file(fetched), load_file(served), 0)


def test_offline_a_cached_model_opens_and_another_gets_one_line(letters, tmp_path):
    cached = tmp_path / "hub" / "models--someone--tiny"
    tformer.export(sample("llama", letters), cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    offline = ["env", "HF_HUB_OFFLINE=1", f"HF_HUB_CACHE={cached.parent}", *LAUNCH, "export"]
    found, absent = (
        run([*offline, f"--checkpoint=someone/{name}", f"--output={tmp_path / name}"])
        for name in ("tiny", "huge")
    )
    assert (tmp_path / "tiny" / "model.safetensors").exists(), found.stderr
    assert absent.returncode == 1 and absent.stderr.count("\n") == 1
    assert "someone/huge is no folder here, is not in the Hugging Face cache" in absent.stderr
