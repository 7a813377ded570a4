"""`hf:` names, on a stand-in with the layout of wmt/wmt14: in a folder, and on a loopback hub."""

import json
import os
import re
import shutil
import subprocess
import urllib.parse

import datasets
import pyarrow.parquet
import pytest

from tests.helpers import LAUNCH, rows_of
from tests.servers import COMMIT, HubHandler, serving
from tformer import DataConfig, InputError
from tformer.data.corpus import open_corpus
from tformer.data.number_words import dutch, english

SPLITS = {"train": range(100, 500), "validation": range(20, 24), "test": range(30, 34)}


@pytest.fixture
def stand_in(tmp_path):
    folder = tmp_path / "wmt" / "wmt14"
    (folder / "de-en").mkdir(parents=True)
    for split, numbers in SPLITS.items():
        rows = [{"translation": {"de": dutch(n), "en": english(n)}} for n in numbers]
        path = folder / "de-en" / f"{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    files = [{"split": split, "path": f"de-en/{split}-*"} for split in SPLITS]
    card = json.dumps([{"config_name": "de-en", "data_files": files}])
    (folder / "README.md").write_text(f"---\nconfigs: {card}\n---\n")
    return folder


def read(folder, name, **fields):
    config = DataConfig(dir=str(folder), train=name, **{"source": "en", "target": "de"} | fields)
    return list(open_corpus(config, "train", 2).examples())


def test_rows_come_in_order_up_to_the_cap(stand_in, tmp_path):
    expected = [(english(n), dutch(n)) for n in SPLITS["train"]]
    assert read(tmp_path, "hf:wmt/wmt14:de-en:train") == expected
    assert read(tmp_path, "hf:wmt/wmt14:de-en:train", max_rows=3) == expected[:3]


@pytest.mark.parametrize(
    "name, target, message",
    [
        ("de-en:train", "fr", "no column 'fr'.*'translation.de', 'translation.en'"),
        ("fr-en:train", "de", "wmt14: .*'fr-en'.*de-en"),
        ("de-en:dev", "de", "wmt14: .*dev.*validation"),
    ],
)
def test_what_does_not_exist_is_listed_beside_what_does(stand_in, tmp_path, name, target, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, f"hf:wmt/wmt14:{name}", target=target)


@pytest.mark.parametrize("name, delimiter", [("train.csv", ","), ("train.tsv", "\t")])
def test_cells_that_are_stored_as_csv_stay_as_they_are_written(tmp_path, name, delimiter):
    pairs = [("007", "null"), ("1.50", "None"), ("", "NA"), ("12", "True")]
    (tmp_path / "mine").mkdir()
    lines = (delimiter.join(row) for row in [("en", "de"), *pairs])
    (tmp_path / "mine" / name).write_text("\n".join(lines))
    assert read(tmp_path, "hf:mine::train") == pairs


@pytest.mark.parametrize("rows", ['"Yes," he said\tja\n', '"Yes,"" he\nsaid"\tja\n'])
def test_quotes_in_a_data_set_of_tsv_files_are_read_as_in_any_other(tmp_path, rows):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "train.tsv").write_text(f"en\tde\n{rows}b\tc\n")
    assert read(tmp_path, "hf:mine::train") == read(tmp_path, "mine/train.tsv")


def held_out(name, folder):
    """Through the cache, as a run reads it."""
    config = DataConfig(dir=str(folder), valid=name, target="text")
    return [text for (text,) in open_corpus(config, "valid", 1).examples()]


def test_a_local_folder_gives_the_rows_that_it_has_now(tmp_path, monkeypatch):
    for parent in ("here", "there"):
        (folder := tmp_path / parent / "mine").mkdir(parents=True)
        (folder / "test.jsonl").write_text(json.dumps({"text": parent}))
        (folder / "train.jsonl").write_text(json.dumps({"text": "other"}))
        monkeypatch.chdir(folder.parent)
        assert held_out("hf:mine::test", tmp_path / "elsewhere") == [parent]
    (folder / "test.jsonl").rename(folder / "dev.jsonl")
    (folder / "train.jsonl").rename(folder / "test.jsonl")
    assert held_out("hf:mine::test", tmp_path / "elsewhere") == ["other"]
    assert held_out("hf:mine::test", folder.parent) == ["other"]
    (folder / "test.jsonl").rename(folder / "validation.jsonl")
    (folder / "dev.jsonl").rename(folder / "test.jsonl")
    assert held_out("hf:mine::test", folder.parent) == ["there"]


@pytest.mark.parametrize("in_splits", [True, False])
def test_a_saved_data_set_gives_its_rows_once_after_a_map(tmp_path, in_splits):
    rows = datasets.Dataset.from_dict({"text": ["a", "b"]})
    (datasets.DatasetDict(train=rows) if in_splits else rows).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"].upper()})
    assert held_out("hf:saved::train", tmp_path) == ["a", "b"]
    with pytest.raises(InputError, match="no split 'test', only train"):
        held_out("hf:saved::test", tmp_path)


@pytest.mark.slow
def test_the_papers_base_model_takes_steps(cli, stand_in, tmp_path):
    flags = "--train.steps=2 --train.batch_tokens=128 --data.max_length=32 --train.log_every=1"
    flags += " --decode.max_new_tokens=2 --decode.batch_size=4 --optimizer.warmup_steps=10"
    flags += " --train.eval_samples=0"
    where = f"--data.dir={tmp_path}", f"--workdir={tmp_path}/run"
    result = cli("--experiment=wmt14_base", *where, *flags.split())
    first, second = rows_of(tmp_path / "run")
    assert second["loss"] < first["loss"]
    assert "Training 44," in result.err and "bleu" in json.loads(result.out)["test"]


def hub_for(commits):
    """Answers the few requests with which `datasets` streams a data set's commits."""

    class Hub(HubHandler):
        def do_GET(self):
            url = urllib.parse.unquote(self.path.split("?")[0])
            url = re.sub("wmt14$", "wmt14/revision/main", url)
            asked = re.fullmatch(r"(?:/api)?/datasets/wmt/wmt14/([\w-]+)/[^/]+/?(.*)", url)
            commit = next((each for each in commits if each in url), list(commits)[-1])
            folder, header = commits[commit], {"X-Repo-Commit": commit}

            def entry(path):
                kind, name = "file" if path.is_file() else "directory", path.relative_to(folder)
                return {"type": kind, "path": str(name), "size": path.stat().st_size, "oid": commit}

            if not asked or not (path := folder / asked[2]).exists():
                fault = "EntryNotFound" if asked else "RepoNotFound"
                return self.answer(404, b"", {"X-Error-Code": fault})
            if asked[1] == "resolve":
                span = re.findall(r"\d+", self.headers.get("Range", ""))
                start, last = map(int, span) if span else (0, path.stat().st_size)
                return self.answer(
                    206 if span else 200, path.read_bytes()[start : last + 1], header
                )
            value = {"id": "wmt/wmt14", "sha": commit}
            if asked[1] == "tree":
                value = list(map(entry, path.glob("**/*" if "=true" in self.path.lower() else "*")))
            elif asked[1] == "paths-info":
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                paths = [folder / name for name in urllib.parse.parse_qs(form)["paths"]]
                value = [entry(path) for path in paths if path.exists()]
            self.answer(200, json.dumps(value).encode())

        do_HEAD = do_POST = do_GET

    return Hub


@pytest.fixture
def launch(tmp_path):
    """Runs a command in a process for which the hub is `url`."""

    def run(url, *flags):
        # With these, the endpoint and a revision other than main, `datasets` asks no other host.
        environment = os.environ | {
            "HF_ENDPOINT": url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "no_proxy": "127.0.0.1",
        }
        return subprocess.run([*LAUNCH, *flags], env=environment, capture_output=True, text=True)

    return run


def training(name, workdir, steps):
    flags = f"--data.train=hf:{name}@v1:de-en:train --data.valid= --data.test= --data.target=de"
    flags += f" --train.steps={steps} --data.max_rows=100 --optimizer.name=adam"
    flags += " --model.encoder_layers=1 --model.decoder_layers=1 --train.eval_samples=0"
    return [f"--workdir={workdir}", *flags.split(), "--decode.max_new_tokens=2"]


@pytest.mark.slow
def test_a_data_set_streams_from_a_hub_and_then_serves_without_it(stand_in, tmp_path, launch):
    with serving(hub_for({COMMIT: stand_in})) as url:
        missing, first = (
            launch(url, *training(name, tmp_path / "run", 1)) for name in ("wmt/typo", "wmt/wmt14")
        )
    assert missing.stderr.startswith("error: cannot read the data set wmt/typo"), missing.stderr
    assert first.returncode == 0 and re.search(r"Data: 9\d pairs", first.stderr), first.stderr
    for workdir in ("run", "new"):
        results = launch(url, *training("wmt/wmt14", tmp_path / workdir, 2)).stdout
        assert json.loads(results)["valid"]["trained_steps"] == 2


@pytest.mark.slow
def test_a_run_keeps_to_the_commit_that_it_first_read_in_every_split(stand_in, tmp_path, launch):
    later = shutil.copytree(stand_in, tmp_path / "later")
    shutil.copy(*(later / f"de-en/{x}-00000-of-00001.parquet" for x in ("validation", "test")))
    run, commits = tmp_path / "run", {COMMIT: stand_in}

    def loss_on(split, checkpoint):
        flags = f"--checkpoint={checkpoint}", f"--data.test=hf:wmt/wmt14@v1:de-en:{split}"
        return json.loads(launch(url, "evaluate", *flags).stdout)["loss"]

    with serving(hub_for(commits)) as url:
        launch(url, *training("wmt/wmt14", run, 1))
        commits["2" * 40] = later
        assert loss_on("test", run) != loss_on("validation", run)
        launch(url, *training("wmt/wmt14", new := tmp_path / "new", 1))
        assert loss_on("test", new) == loss_on("validation", new)
    for folder, commit in zip((run, new), commits, strict=True):
        recorded = json.loads((folder / "config.json").read_text())["data"]["commits"]
        assert recorded == [f"wmt/wmt14@v1={commit}"]
