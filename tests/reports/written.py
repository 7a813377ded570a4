"""Run folders that are written by hand, as far as a report reads them."""

import json

import tformer
from tformer.config.experiment import flatten
from tformer.config.record import to_record

RATE = "optimizer.learning_rate"
HOSTILE = ['=1+1"', "</script><img src=x onerror=alert(1)>", r"50% \input{x} $a_b$ & #|", "a\nb"]


def write_run(folder, overrides, valid=None, test=0.0, *, running=False, logged=None, **facts):
    """Twenty steps and 2,000 tokens in four seconds. Without `valid`, it failed.

    Its loss falls to `valid`. `logged(step)` adds to its `train` rows, and `facts` to its record.
    """
    folder.mkdir(parents=True)
    record = to_record(tformer.load_experiment(tformer.Experiment(), overrides))
    record["costs"] = {"parameters": 1234567, "flops_per_token": 3e6}
    (folder / "config.json").write_text(json.dumps(record | facts))
    rows = []
    for step in (5, 10, 15, 20):
        row = {"step": step, "loss": (valid or 1) + 5 / step - 0.25}
        counts = {"tokens": 100 * step, "tokens_per_second": 500} | (logged(step) if logged else {})
        rows += [{"split": "train"} | row | counts, {"split": "valid"} | row]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if valid is None:
        (folder / "stopped.json").write_text(json.dumps({"state": "failed", "cause": HOSTILE[1]}))
    elif not running:
        results = {"valid": {"loss": valid, "bleu": 10 * valid}}
        results |= {} if test is None else {"test": {"loss": test}}
        (folder / "results.json").write_text(json.dumps(results))


def write_rates(folder, losses):
    """A run for each rate, or for a list of losses one for each seed."""
    for rate, each in losses.items():
        for seed, loss in enumerate(each if isinstance(each, list) else [each]):
            write_run(folder / f"{rate}" / f"{seed}", {RATE: rate, "train.seed": seed}, loss, rate)
    return folder


def write_unrelated(folder):
    """Five runs of different recipes, with names that say what they are."""
    for at, name in enumerate(["numbers", "multi30k", "wmt14_big", "translation", "wmt14_base"]):
        values = flatten(tformer.load_experiment(name))
        write_run(folder / name, values, 2 + at / 7)
    return folder


def write_scaling(folder, sizes_for, budgets=(1e17, 3e17, 1e18, 3e18), noise=lambda: 0):
    """Losses by the law of Hoffmann et al. (2022), whose best size grows as FLOPs^(0.28 / 0.62)."""
    for flops in budgets:
        best = (0.34 * 406.4 / (0.28 * 410.7)) ** (1 / 0.62) * (flops / 6) ** (0.28 / 0.62)
        for size in map(round, sizes_for(flops, best)):
            tokens = round(flops / 6 / size)
            write_run(
                folder / f"{flops:g}-{size}",
                {"model.d_ff": size // 1000, "train.tokens": tokens},
                1.69 + 406.4 / size**0.34 + 410.7 / tokens**0.28 + noise(),
                logged=lambda step, total=tokens: {"tokens": total * step // 20},
                costs={"parameters": size, "flops_per_token": 6 * size},
            )
    return folder


def around(flops, best):
    return [best * x for x in (0.3, 0.5, 0.9, 1.7, 3.1)]
