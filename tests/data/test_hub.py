"""`hf:` names, on a stand-in with the layout of wmt/wmt14: in a folder, and on a loopback hub."""

import json
import os
import re
import subprocess
import urllib.parse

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


@pytest.mark.slow
def test_the_papers_base_model_takes_steps(cli, stand_in, tmp_path):
    flags = "--train.steps=2 --train.batch_tokens=1000 --train.log_every=1 --train.eval_samples=0"
    flags += " --decode.max_new_tokens=2 --decode.batch_size=4 --optimizer.warmup_steps=10"
    where = f"--data.dir={tmp_path}", f"--workdir={tmp_path}/run"
    result = cli("--experiment=wmt14_base", *where, *flags.split())
    first, second = rows_of(tmp_path / "run")
    assert second["loss"] < first["loss"]
    assert "Training 44," in result.err and "bleu" in json.loads(result.out)["test"]


def hub_for(folder):
    """Answers the few requests with which `datasets` streams one data set."""

    def entry(path):
        kind, size = "file" if path.is_file() else "directory", path.stat().st_size
        return {"type": kind, "path": str(path.relative_to(folder)), "size": size, "oid": COMMIT}

    class Hub(HubHandler):
        def do_GET(self):
            url = urllib.parse.unquote(self.path.split("?")[0])
            asked = re.fullmatch(r"(?:/api)?/datasets/wmt/wmt14/([\w-]+)/[^/]+/?(.*)", url)
            if not asked or not (path := folder / asked[2]).exists():
                fault = "EntryNotFound" if asked else "RepoNotFound"
                return self.answer(404, b"", {"X-Error-Code": fault})
            if asked[1] == "resolve":
                span = re.findall(r"\d+", self.headers.get("Range", ""))
                start, last = map(int, span) if span else (0, path.stat().st_size)
                return self.answer(206 if span else 200, path.read_bytes()[start : last + 1])
            value = {"id": "wmt/wmt14", "sha": COMMIT}
            if asked[1] == "tree":
                value = list(map(entry, path.glob("**/*" if "=true" in self.path.lower() else "*")))
            elif asked[1] == "paths-info":
                form = self.rfile.read(int(self.headers["Content-Length"])).decode()
                paths = [folder / name for name in urllib.parse.parse_qs(form)["paths"]]
                value = [entry(path) for path in paths if path.exists()]
            self.answer(200, json.dumps(value).encode())

        do_HEAD = do_POST = do_GET

    return Hub


@pytest.mark.slow
def test_a_data_set_streams_from_a_hub_and_then_resumes_without_it(stand_in, tmp_path):
    # With these, the endpoint and a revision other than main, `datasets` asks no other host.
    environment = os.environ | {
        "HF_HOME": str(tmp_path / "hf"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "no_proxy": "127.0.0.1",
    }

    def launch(name, steps):
        flags = f"--data.train=hf:{name}@v1:de-en:train --data.valid= --data.test= --data.target=de"
        flags += f" --train.steps={steps} --data.max_rows=100 --optimizer.name=adam"
        command = [*LAUNCH, f"--workdir={tmp_path}/run", *flags.split()]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    with serving(hub_for(stand_in)) as url:
        environment["HF_ENDPOINT"] = url
        missing, first = launch("wmt/typo", 1), launch("wmt/wmt14", 1)
    assert missing.stderr.startswith("error: cannot read the data set wmt/typo"), missing.stderr
    assert first.returncode == 0 and "95 pairs" in first.stderr, first.stderr
    assert json.loads(launch("wmt/wmt14", 2).stdout)["valid"]["trained_steps"] == 2
