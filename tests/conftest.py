import gc
import logging
import os
import shutil
import string
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import jax
import pytest

import tformer
from tests.helpers import rows_of, tiny_experiment, write_pairs
from tformer.cli.main import main
from tformer.config.objectives import objective_spec
from tformer.data.corpus import Corpus
from tformer.data.number_words import dutch, english
from tformer.data.vocabulary import tokenizer_for
from tformer.training.run import run_experiment

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Launches share a GPU with us.
# The same programs, with less of LLVM's polish on a CPU. That saves a seventh of a short launch.
QUICK = "--xla_llvm_disable_expensive_passes=true --xla_backend_optimization_level=1"
if jax.__version_info__ < (0, 11):  # An unknown flag is fatal. These save 40% of a small test.
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK)
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["XDG_CACHE_HOME"] = str(folder)
    own = (
        tmp_path_factory.getbasetemp()
    )  # The workers' folders lie in one, and they share programs.
    compiled = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "compiled"
    compiled.mkdir(exist_ok=True)
    (folder / "tformer").mkdir()
    (folder / "tformer" / "compiled").symlink_to(compiled)
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(autouse=True)
def quick_compilation(request):
    """Compiling is most of a small test's time. Those that train keep the code that users get."""
    trains = {"corpus_dir", "cli"} & {*request.fixturenames} or "slow" in request.keywords
    jax.config.update("jax_disable_most_optimizations", not trains)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def few_compiled_programs():
    """Each one that JAX keeps holds memory maps, and Linux ends a process at 65,530 of those."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def corpus_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    for split, remainders in (("train", range(2, 20)), ("valid", [0]), ("test", [1])):
        numbers = [n for n in range(20, 420) if (n + n // 20) % 20 in remainders]
        write_pairs(folder / split, [(english(n), dutch(n)) for n in numbers])
    return folder


@pytest.fixture(scope="session")
def letters(private_cache):
    """A tokenizer with a token for each small letter and the space, and one for gaps."""
    corpus = Corpus("letters", "letters", lambda: [(f"{string.ascii_lowercase} ",)])
    config = tformer.TokenizerConfig(kind="characters")
    return tokenizer_for(corpus, config, objective_spec(tformer.ModelConfig(decoder_layers=0)))


@pytest.fixture(scope="session")
def trained(corpus_dir, tmp_path_factory):
    """A finished run, for reading only. Its folder's name has a space and an accent."""
    workdir = tmp_path_factory.mktemp("runs") / "één run"
    run_experiment(tiny_experiment(corpus_dir), workdir)
    return workdir


@pytest.fixture
def copy_of_trained(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


@pytest.fixture
def launch_until():
    """Starts a launch, and returns it once a step is logged. None outlives the test."""
    started = []

    def launch(argv, workdir, step, **keywords):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started.append(subprocess.Popen(argv, **quiet | keywords))
        deadline = time.monotonic() + 300
        while step and not ((workdir / "metrics.jsonl").exists() and len(rows_of(workdir)) >= step):
            assert started[-1].poll() is None and time.monotonic() < deadline
            time.sleep(0.01)
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path_factory):
    """Runs a command line in this process."""
    logger = logging.getLogger("tformer")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    def run(*argv, stdin=b""):
        path = tmp_path_factory.mktemp("stdin") / "bytes"
        path.write_bytes(stdin)
        capsys.readouterr()
        with path.open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            status = main([str(word) for word in argv])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def open_page():
    """Opens a file in Chromium. The test fails if it logs an error or asks for anything else."""
    from playwright.sync_api import sync_playwright

    faults = []

    def open_file(path, **options):
        page = browser.new_page(offline=True, **options)
        page.on("console", lambda it: it.type == "error" and faults.append(it.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda it: it.url != path.as_uri() and faults.append(it.url))
        page.goto(path.as_uri())
        return page

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield open_file
        browser.close()
    assert faults == []
