"""Reads a `config.json` of format 1 as one of format 2.

A run that began in format 1 says so in `began_in_format`, also after it has resumed. To go on with
the rows and the optimizer state that it has, it keeps these rules, each where `format_1` is asked:

- Validation text is held out from the first `data.max_rows` rows only.
- Text to translate is not normalised, and sources in two Unicode forms count as different.
- A BPE of the user's own drops the characters that it lacks.
- Text that is in the validation or test split too is trained on.
- An `hf:` data set has no commit, and a local one is read by `load_dataset` and known by its bytes.
- A masked language model is validated at its own `train.mask_rate`.
- Muon and weight decay know a parameter by the last key of its path, whatever kind of key that is.
- A built-in experiment has the recipe that it had then, which `RECIPES` gives.
- Nothing is refused that format 1 accepted.
"""

from typing import Any

_PLAIN = {"model.block": "sequential", "optimizer.momentum": None, "train.scaled_epochs": None}
# The values of built-in experiments that have changed since.
RECIPES: dict[str, dict[str, Any]] = {
    "translation": _PLAIN | {"train.steps": 1500, "train.batch_tokens": 3072, "train.select": ""},
    "language_model": _PLAIN | {"train.steps": 1500, "train.eval_every": 250},
    "cloze": _PLAIN | {"train.steps": 1000},
    "shakespeare": _PLAIN | {"train.steps": 600},
    "finetune": {"model.dropout": 0.1},
}


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """The file itself changes only when the run trains on or is scored anew."""
    data, train, decode = (record.get(name, {}) for name in ("data", "train", "decode"))
    if decode.get("max_source_tokens") == 256:  # The default, which is now to leave it unset.
        decode = decode | {"max_source_tokens": None}
    # The lengths of the pairs were not recorded, but none was longer than a row.
    length = data.get("max_length", 128)
    lengths = {
        "source": data.get("context") or length,
        "sentences": None if train.get("init_from") else 1,
        "ratio": 1.0,
        "extra": max(50, length),
    }
    stage = {"start": 0, "values": {}, "versions": record.get("versions", {})}
    return record | {"began_in_format": 1, "decode": decode, "lengths": lengths, "stages": [stage]}
