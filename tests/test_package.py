import json
import os
import shutil
import sys
import tarfile
import zipfile

import pytest

from tests.helpers import BRIEF_NUMBERS, ROOT, run

pytestmark = pytest.mark.slow


def files_under(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file())
    return {path.relative_to(ROOT).as_posix() for path in paths if path.suffix != ".pyc"}


def copy_of_tree(folder):
    ignored = [".*", "*.egg-info", "build", "dist", "runs", "sweeps"]
    top = shutil.ignore_patterns(*ignored)(ROOT, os.listdir(ROOT))
    return shutil.copytree(ROOT, folder, ignore=lambda at, _: top if at == str(ROOT) else ())


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The source archive, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("package")
    tree = copy_of_tree(folder / "tree")
    result = run([sys.executable, "-m", "build", "--outdir", folder, tree])
    assert result.returncode == 0, result.stderr
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def test_the_archives_lack_no_file(built):
    with tarfile.open(built[0]) as source, zipfile.ZipFile(built[1]) as wheel:
        in_source = {name.partition("/")[2] for name in source.getnames()}
        in_wheel = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert (
        files_under("tformer", "experiments", "tests", "docs") | {"launch.py", "setup.py"}
        <= in_source
    )
    assert in_wheel == files_under("tformer") | {f"tformer/{x}" for x in files_under("experiments")}


def test_a_script_beside_an_editable_clone_imports_the_package(tmp_path):
    clone, python = copy_of_tree(tmp_path / "tformer"), tmp_path / "venv" / "bin" / "python"
    run([sys.executable, "-m", "venv", tmp_path / "venv"])
    installed = run([python, "-m", "pip", "install", "--no-deps", "-e", clone])
    assert installed.returncode == 0, installed.stderr
    for name in ("experiments", "benchmarks"):  # The clone's folders must not hide the user's own.
        (tmp_path / name).mkdir()
        (tmp_path / name / "mine.py").touch()
    script = "import experiments.mine, benchmarks.mine, importlib.util as util\n"
    (tmp_path / "script.py").write_text(script + "print(util.find_spec('tformer').origin)")
    found = run([python, tmp_path / "script.py"])
    assert found.stdout.strip() == str(clone / "tformer" / "__init__.py"), found.stderr


def test_an_installed_wheel_trains_translates_sweeps_and_explains(built, tmp_path):
    site = tmp_path / "site"
    run([sys.executable, "-m", "pip", "install", "--no-deps", f"--target={site}", built[1]])
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    origin = run([sys.executable, "-c", "import tformer; print(tformer.__file__)"], **outside)
    assert origin.stdout.startswith(str(site))

    def tformer(*argv, **keywords):
        result = run([site / "bin" / "tformer", *argv], **outside, **keywords)
        assert result.returncode == 0, result.stderr
        return result.stdout

    model = "--checkpoint=runs/numbers"
    assert json.loads(tformer("train", *BRIEF_NUMBERS))["valid"]["step"] == 2
    assert tformer("translate", model, input="one\ntwo\n").count("\n") == 2
    assert "±" in tformer("sweep", "--vary=train.seed=0,1", *BRIEF_NUMBERS)
    assert "<script" in tformer("explain", model, "--text=one", "--output=-")
