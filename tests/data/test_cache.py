import pytest

from tformer import TformerError
from tformer.data import cache
from tformer.data.cache import cache_folder, cached_files, cached_json

DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-2],
    "zeroed": lambda data: bytes(len(data)),
    "changed": lambda data: data.replace(b"777", b"778"),
    "of another shape": lambda data: b"{}",
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_value_is_computed_again(damage):
    cached_json("values", "key", lambda: [777])
    [path] = cache_folder("values").iterdir()
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert cached_json("values", "key", lambda: [777]) == [777]
    assert cached_json("values", "key", pytest.fail) == [777]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["index.json", "tokens"])
def test_a_damaged_folder_is_built_again(damage, name):
    def build(folder):
        (folder / "tokens").write_text("777")
        return {"count": 777}

    path = cached_files("folders", "key", build)[0] / name
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    for builder in (build, pytest.fail):
        folder, summary, *_ = cached_files("folders", "key", builder)
        assert ((folder / "tokens").read_text(), summary) == ("777", {"count": 777})


def test_a_cache_that_cannot_be_made_names_the_variable_that_moves_it(tmp_path):
    (tmp_path / "tformer").touch()
    with pytest.raises(TformerError, match=f"cannot write {tmp_path}/tformer.*XDG_CACHE_HOME"):
        cached_files("folders", "key", dict)


def test_evaluate_needs_no_cache_that_it_can_write(cli, trained, tmp_path):
    (tmp_path / "tformer").touch()
    result = cli(
        "evaluate", f"--checkpoint={trained}", "--split=train", "--data.bleu_tokenizer=char"
    )
    assert result.status == 0, result.err


def test_a_cache_that_is_full_names_it_too_and_keeps_no_remains(tmp_path):
    def build(folder):
        with open("/dev/full", "w") as file:
            file.write("x")

    with pytest.raises(TformerError, match=f"{tmp_path}.*No space left.*XDG_CACHE_HOME"):
        cached_files("folders", "key", build)
    assert not any(path.is_dir() for path in cache_folder("folders").iterdir())


def test_what_an_editor_leaves_beside_a_module_is_not_code(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACKAGE", package := tmp_path / "package")
    (package / "layers" / ".ipynb_checkpoints").mkdir(parents=True)
    for name in ["norm.py", "norm copy.py", ".ipynb_checkpoints/norm-checkpoint.py"]:
        (package / "layers" / name).write_text("x = 1\n")
    (package / "layers" / ".#norm.py").symlink_to("a lock that points nowhere")
    assert list(cache.package_digests()) == ["layers/norm.py"]
