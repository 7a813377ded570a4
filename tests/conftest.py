import functools
import gc
import http.server
import logging
import os
import shutil
import signal
import string
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import hypothesis
import jax
import pytest

import tformer
from tests import compiling
from tests.eight_devices import EightDevices
from tests.helpers import rows_of, tiny_experiment, write_pairs
from tformer.cli.main import main
from tformer.cli.process import collect_rarely
from tformer.config.objectives import objective_spec
from tformer.data.corpus import Corpus
from tformer.data.number_words import dutch, english
from tformer.data.vocabulary import tokenizer_for
from tformer.devices.allocator import keep_freed_memory
from tformer.training.launch import launch

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Launches share a GPU with us.
compiling.compile_quickly()
if (
    "PYTEST_XDIST_WORKER" in os.environ
):  # Each worker has one core, so more threads only get in the way.
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "PJRT_NPROC"):
        os.environ.setdefault(variable, "1")
keep_freed_memory()
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def optimization(request):
    """A test that is marked `optimized` computes enough to repay the compiler's effort."""
    compiling.optimize("optimized" in request.keywords)
    yield
    compiling.optimize(False)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """The cache of data is new. Compiled programs are known by their contents, so they are kept."""
    folder, compiled = tmp_path_factory.mktemp("cache"), pytestconfig.cache.mkdir("compiled")
    os.environ["XDG_CACHE_HOME"] = str(folder)
    (folder / "tformer").mkdir()
    (folder / "tformer" / "compiled").symlink_to(compiled)
    jax.config.update("jax_compilation_cache_dir", str(compiled))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


@pytest.fixture(scope="session", autouse=True)
def heeded_signals():
    """Undoes what `nohup` and a shell's `&` leave behind: a SIGHUP and a SIGINT that are ignored.

    Every process that a test starts would inherit that, but it does not inherit a handler.
    """
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: lambda *_: None}
    for number, handler in handlers.items():
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.fixture(scope="module", autouse=True)
def rare_garbage_collection():
    """What has been imported and traced so far stays, so no collection need search it again."""
    collect_rarely()
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def new_mlir_contexts():
    compiling.renew_contexts()


@pytest.fixture(autouse=True)
def few_compiled_programs():
    compiling.drop_programs_if_many()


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
    launch(tiny_experiment(corpus_dir), workdir)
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


@pytest.fixture(scope="session")
def eight():
    """A process with eight virtual devices, whose `cli` runs a command and `call` a function."""
    devices = EightDevices()
    with devices.process:
        yield devices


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


@pytest.fixture(scope="module")
def chromium():
    """It lasts for one file only, because Playwright keeps an event loop running meanwhile."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            ignore_default_args=["--disable-back-forward-cache"],
        )
        yield browser
        browser.close()


@pytest.fixture
def open_page(chromium):
    """Opens a file in Chromium. The test fails if it logs an error or asks for anything else."""
    faults = []

    def open_file(path, **options):
        page = chromium.new_page(offline=True, **options)
        page.on("console", lambda it: it.type == "error" and faults.append(it.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda it: it.url != path.as_uri() and faults.append(it.url))
        page.goto(path.as_uri())
        return page

    yield open_file
    for context in chromium.contexts:
        context.close()
    assert faults == []


SETTLED = """new Promise(function wait(done) {
    document.readyState === "complete" ? setTimeout(done, 500) : setTimeout(wait, 50, done);
})"""


@pytest.fixture(params=[True, False], ids=["cached", "loaded anew"])
def away_and_back(request, chromium, tmp_path):
    """Opens the page that `save(path)` writes. Also gives a function that leaves it and goes Back.

    Chromium's back/forward cache takes a page from loopback, and no file.
    """
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=[0.05]).start()
    (tmp_path / "other.html").write_text("<script>setTimeout(() => history.back(), 100)</script>")
    context = chromium.new_context()

    def leave_and_return(page):
        page.evaluate("addEventListener('pageshow', () => (window.wasCached = true))")
        with page.expect_navigation(url="**/index.html*", wait_until="commit"):
            page.evaluate("location.href = 'other.html'")
        page.evaluate(SETTLED)
        assert page.evaluate("Boolean(window.wasCached)") == request.param

    def open_file(save):
        save(tmp_path / "index.html")
        folder = f"http://127.0.0.1:{server.server_port}" if request.param else tmp_path.as_uri()
        (page := context.new_page()).goto(f"{folder}/index.html")
        return page, functools.partial(leave_and_return, page)

    yield open_file
    context.close()
    server.shutdown()
    server.server_close()
