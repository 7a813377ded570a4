"""Hub ids, against the client's cache and a hub on the loopback address."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

import tformer
from tests.helpers import LAUNCH, assert_trees_close, run, tiny_experiment
from tests.servers import COMMIT, HubHandler, serving


def fetch(folder, tmp_path, lists=True):
    """Exports `folder` from a hub that holds one commit, but says that `main` has moved on."""
    answers = {"/api/models/someone/tiny/revision/main": b'{"id": "", "sha": "%s"}' % (b"b" * 40)}
    listing = []
    for path in folder.iterdir():
        listing += [{"type": "file", "path": path.name, "size": path.stat().st_size, "oid": COMMIT}]
        for revision in ("main", COMMIT):
            answers[f"/someone/tiny/resolve/{revision}/{path.name}"] = path.read_bytes()
    if lists:
        answers[f"/api/models/someone/tiny/tree/{COMMIT}"] = json.dumps(listing).encode()

    class Hub(HubHandler):
        def do_GET(self):
            if body := answers.get(self.path.split("?")[0]):
                return self.answer(200, body)
            fault = {"X-Error-Code": "EntryNotFound"} if "/resolve/" in self.path else {}
            self.answer(404, b"", fault)

        do_HEAD = do_GET

    with serving(Hub) as url:
        settings = [f"HF_ENDPOINT={url}", "no_proxy=127.0.0.1"]
        settings += [f"HF_HOME={tmp_path}/hf", "HF_HUB_OFFLINE=0", "HF_HUB_DISABLE_TELEMETRY=1"]
        flags = "--checkpoint=someone/tiny", f"--output={tmp_path}/fetched"
        return run(["env", *settings, *LAUNCH, "export", *flags])


def test_the_weights_come_from_the_commit_of_the_config(folder, tmp_path):
    result = fetch(folder, tmp_path)
    assert result.returncode == 0, result.stderr
    fetched = load_file(tmp_path / "fetched" / "model.safetensors")
    assert_trees_close(fetched, load_file(folder / "model.safetensors"), 0)


def test_only_the_shards_that_the_index_names_are_downloaded(folder, tmp_path):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    save_file(tensors, folder / "weights-1.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "weights-1.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    result = fetch(folder, tmp_path)
    assert result.returncode == 0, result.stderr
    fetched = (tmp_path / "hf").glob("hub/*/snapshots/*/*.safetensors")
    assert [path.name for path in fetched] == ["weights-1.safetensors"]


def test_a_listing_that_fails_is_a_failed_download(folder, tmp_path):
    assert "cannot be downloaded (Client error '404" in fetch(folder, tmp_path, lists=False).stderr


@pytest.mark.parametrize(
    "name, message", [("config.json", "has no config.json"), ("model.safetensors", "pickled")]
)
def test_a_file_that_the_repository_lacks_is_named(folder, tmp_path, name, message):
    (folder / name).unlink()
    error = fetch(folder, tmp_path).stderr
    assert message in error and name in error and error.count("\n") == 1


@pytest.mark.slow
def test_offline_a_cached_model_opens_and_another_gets_one_line(folder, tmp_path):
    cached = tmp_path / "hub" / "models--someone--tiny"
    shutil.copytree(folder, cached / "snapshots" / COMMIT)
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


@pytest.mark.hub
def test_a_hub_id_names_a_tokenizer(corpus_dir):
    experiment = tiny_experiment(corpus_dir, {"tokenizer.file": "openai-community/gpt2"})
    assert tformer.text_task(experiment).tokenizer.encode("Hello world") == [15496, 995]
