"""`report` on 500 runs of 1,000 logged steps: its time, the size of its page, and its clicks.

    python -m benchmarks.report [FOLDER]

The runs are made up, in FOLDER if one is named. It needs the `chromium` on PATH. A click is timed
until the charts are drawn anew and the next frame has been painted.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import tformer
from benchmarks.page import CLICK
from tformer.config.record import to_record

SPACE: dict = {
    "optimizer.learning_rate": tformer.Range(1e-4, 1e-1, log=True),
    "optimizer.weight_decay": [0.0, 0.01, 0.1],
    "optimizer.name": ["adamw", "muon", "lion"],
    "model.dropout": tformer.Range(0.0, 0.3),
}


def write_runs(root: Path) -> None:
    """Writes the runs of a made-up random search, in which each run is a row of its own."""
    random, steps = np.random.RandomState(0), np.arange(1, 1001)
    for number, values in enumerate(tformer.random_sweep(SPACE, 500)):
        (folder := root / f"run_{number}").mkdir(parents=True)
        record = to_record(
            tformer.load_experiment(tformer.Experiment(), values | {"train.steps": 1000})
        )
        record["costs"] = {"parameters": 10**6, "flops_per_token": 6e6}
        (folder / "config.json").write_text(json.dumps(record))
        floor = (
            2
            + 0.15 * (np.log10(values["optimizer.learning_rate"]) + 2.3) ** 2
            + values["model.dropout"]
        )
        losses, rows = floor + 5 / steps**0.5 + 0.03 * random.randn(1000), []
        for step, loss, noise in zip(
            steps.tolist(), losses.tolist(), random.rand(1000).tolist(), strict=True
        ):
            row = {"split": "train", "step": step, "loss": loss, "gradient_norm": noise}
            row |= {
                "parameter_norm": 40 + step / 99,
                "learning_rate": 1 / step,
                "epochs": step / 777,
            }
            rows.append(row | {"tokens": 4096 * step, "tokens_per_second": 9000 + 999 * noise})
            rows += [{"split": "valid", "step": step, "loss": loss}] * (step % 50 == 0)
        (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "results.json").write_text(
            json.dumps({"valid": {"loss": losses[-1], "step": 1000}})
        )


def main() -> None:
    """Prints the three figures."""
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        write_runs(root := Path(*sys.argv[1:] or [scratch]).resolve())
        argv, start = (
            [sys.executable, "launch.py", "report", f"--workdir={root}"],
            time.perf_counter(),
        )
        subprocess.run(argv, check=True, capture_output=True)
        seconds, path = time.perf_counter() - start, root / "report" / "index.html"
        print(f"report: {seconds:.1f} s, and a page of {path.stat().st_size / 1e6:.1f} MB")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        print(f"The page opens in {time.perf_counter() - start:.1f} s")
        kinds = {
            "rows": "tbody tr:nth-child(5n)",
            "headers": "th button",
            "switches": "[type=checkbox]",
        }
        for name, selector in kinds.items():
            clicks = []
            for each in page.locator(selector).element_handles():
                page.locator(
                    "#curves" if name == "switches" else "#filter"
                ).scroll_into_view_if_needed()
                clicks.append(each.evaluate(CLICK))
            median = statistics.median(clicks)
            print(f"{len(clicks)} {name}: median {median:.0f} ms, most {max(clicks):.0f}")


if __name__ == "__main__":
    main()
