"""The attention page of GPT-2 for 32 tokens: its size, its launch, and its slowest click.

    python -m benchmarks.page

It needs the `chromium` on PATH. A click is timed until the next frame has been painted.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from tformer.interop.fetching import find_pretrained

MODEL = "openai-community/gpt2"
TEXT = (
    "When Mary and John went down to the river bank on a warm day in June, they took a basket of "
    "red apples along, and there John gave one to"
)
CLICK = """async (input) => {
    const start = performance.now();
    input.click();
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""


def main() -> None:
    """Prints the page's figures. The download is not timed."""
    find_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path, start = Path(folder, "page.html"), time.perf_counter()
        flags = [f"--checkpoint={MODEL}", f"--text={TEXT}", f"--output={path}"]
        subprocess.run([sys.executable, "launch.py", "explain", *flags], check=True)
        seconds = time.perf_counter() - start
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(path.as_uri())
        inputs = page.locator("input")
        clicks = sorted(inputs.nth(at).evaluate(CLICK) for at in range(inputs.count()))
        tokens = page.locator("#words input").count()
        print(f"{tokens} tokens: {path.stat().st_size / 1e6:.1f} MB, written in {seconds:.1f} s")
        print(
            f"{len(clicks)} clicks: median {clicks[len(clicks) // 2]:.0f} ms, most {clicks[-1]:.0f}"
        )


if __name__ == "__main__":
    main()
