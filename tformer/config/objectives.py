"""The training objectives by name, with what can be known of each without importing JAX.

That is which stacks it trains and how its text is read. Its code is in `tformer/tasks/`.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class ObjectiveSpec:
    """What the config, the readers and the tokenizer need to know of an objective.

    `source` says whether a text comes after a source or a prompt. Texts that are `whole_sentences`
    are normalised, and their first word is tokenized like any other. An objective that
    `masks_tokens` needs a mask token, and scores only `train.mask_rate` of the tokens in training.
    One that is `labelled` reads a label after each text or pair, and trains any stacks.
    Each validation logs the `metrics`, and the results have the `final_metrics` too.
    """

    name: str
    stacks: tuple[str, ...]
    source: Literal["required", "optional", "none"]
    metrics: tuple[str, ...]
    final_metrics: tuple[str, ...] = ()
    whole_sentences: bool = False
    masks_tokens: bool = False
    labelled: bool = False

    @property
    def needs_source(self) -> bool:
        """Whether a text cannot be trained on or scored without its source."""
        return self.source == "required"

    def check_metric(self, name: str, flag: str, *, final: bool) -> None:
        """Refuses a metric that this objective lacks: in the `final` results, or in training."""
        known = [*self.metrics]
        if final:
            known = [x for x in known if not x.startswith("sample_")] + [*self.final_metrics]
        if name not in known and not (final and name.startswith("dropped_")):
            raise ConfigError(
                f"there is no validation metric {name!r}: {flag} takes {', '.join(known)}"
            )


# A model's default objective is the first one here that fits its stacks.
OBJECTIVE_SPECS = {
    spec.name: spec
    for spec in (
        ObjectiveSpec(
            "translation",
            ("encoder", "decoder"),
            "required",
            ("loss", "bits_per_byte", "sample_bleu", "sample_chrf", "sample_exact_match"),
            ("bleu", "chrf", "exact_match", "cut_outputs", "split_sources"),
            whole_sentences=True,
        ),
        ObjectiveSpec(
            "next_token",
            ("decoder",),
            "optional",
            ("loss", "perplexity", "bits_per_byte"),
            ("cut_prompts",),
        ),
        ObjectiveSpec(
            "masked_lm",
            ("encoder",),
            "none",
            ("loss", "accuracy", "baseline_accuracy"),
            masks_tokens=True,
        ),
        ObjectiveSpec(
            "classification",
            (),
            "optional",
            ("loss", "accuracy", "macro_f1", "baseline_accuracy"),
            ("cut_texts",),
            labelled=True,
        ),
    )
}


def objective_spec(model: ModelConfig, name: str | None = None) -> ObjectiveSpec:
    """The objective that `train.objective` names, or else that of the model's labels or stacks."""
    name = name or ("classification" if model.labels else None)
    depths = {"encoder": model.encoder_layers, "decoder": model.decoder_layers}
    stacks = tuple(stack for stack, depth in depths.items() if depth)
    fitting = [spec.name for spec in OBJECTIVE_SPECS.values() if spec.stacks in (stacks, ())]
    if name and name not in fitting:
        needed = " and ".join(
            f"model.{stack}_layers{' above 0' if stack in OBJECTIVE_SPECS[name].stacks else '=0'}"
            for stack in depths
        )
        raise ConfigError(
            f"train.objective={name} needs {needed}, and this model has {model.encoder_layers} "
            f"encoder and {model.decoder_layers} decoder layers: change those, or use "
            f"train.objective={' or '.join(fitting)}"
        )
    return OBJECTIVE_SPECS[name or fitting[0]]


def recorded_objective(values: Mapping[str, Any]) -> ObjectiveSpec:
    """The objective of a run, from its values by dotted name."""
    model = ModelConfig(
        encoder_layers=values["model.encoder_layers"], decoder_layers=values["model.decoder_layers"]
    )
    return objective_spec(model, values["train.objective"])
