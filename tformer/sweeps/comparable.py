"""Which runs can be ranked together, and by which metric."""

from collections.abc import Sequence

from tformer.config.ranking import Ranking
from tformer.sweeps.summaries import Summary

_ACROSS_TOKENIZERS = ("bits_per_byte", "chrf")


def fair_ranking(ranking: Ranking, runs: Sequence[Summary]) -> Ranking:
    """The one asked for, unless it counts by the token and runs on one text have other tokens."""
    tokenizers: dict[str, set[str]] = {}
    for run in runs:
        if run.tokenizer and _is_per_token(ranking, run):
            tokenizers.setdefault(run.validation, set()).add(run.tokenizer)
    if any(len(each) > 1 for each in tokenizers.values()):
        for name in _ACROSS_TOKENIZERS:
            if all(f"valid.{name}" in run.results for run in runs if run.results):
                return Ranking(name)
    return ranking


def footing(ranking: Ranking, run: Summary) -> tuple[str, ...]:
    """Finished runs compare if this is equal: their text, and how the metric splits it up."""
    tokenizer = run.tokenizer if _is_per_token(ranking, run) else ""
    return run.validation, tokenizer, run.bleu_tokenizer if ranking.name == "bleu" else ""


def _is_per_token(ranking: Ranking, run: Summary) -> bool:
    fills_in = "valid.baseline_accuracy" in run.results
    return ranking.name in ("loss", "perplexity") or (fills_in and "accuracy" in ranking.name)
