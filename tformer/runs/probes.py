"""Probes: a few numbers that a run's code computes, by which a later launch knows that code.

A run records them when it starts. An edit or an upgrade that leaves them as they were passes, in
whichever file it is. The probe of the model is here, and `training/probing.py` has the others.
"""

import dataclasses
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.record import Record
from tformer.data.cache import cached_json, fingerprint
from tformer.kernels.implementation import full_precision
from tformer.layers.buffers import is_buffer
from tformer.layers.call import Call
from tformer.models.classifier import label_logits
from tformer.models.parameters import abstract_parameters
from tformer.models.tokens import Tokens, within_positions
from tformer.models.transformer import apply_model, hidden_states, init_model
from tformer.runs.code import edited_files, other_code_error, recorded_code
from tformer.runs.folder import RunFolder

Probe = list[float | None]  # None stands for a number that is not finite, which JSON cannot hold.

_MODEL_TOLERANCE = 1e-4
_WIDTH, _VOCAB_SIZE, _LENGTH, _WINDOW, _KEPT_LOGITS = 16, 29, 12, 4, 16


def as_probe(numbers: Any) -> Probe:
    """Any array or list of numbers as a probe."""
    return [x if np.isfinite(x) else None for x in np.ravel(np.asarray(numbers, float)).tolist()]


def distance(first: Sequence[float | None], second: Sequence[float | None]) -> float:
    """The largest relative difference between two probes' numbers."""
    a, b = np.array(first, float), np.array(second, float)
    if a.shape != b.shape or (np.isnan(a) != np.isnan(b)).any():
        return np.inf
    return float(np.nanmax(abs(a - b) / np.maximum(abs(a) + abs(b), 1e-30), initial=0))


def model_probe(experiment: Experiment) -> Probe:
    """The probabilities of some tokens under the experiment's architecture, with fixed weights.

    It needs no data and no checkpoint, and is the same for any seed, device and precision.
    """
    config = _miniature(experiment.model)
    if config.own_slots:
        return _probabilities(config)
    key = fingerprint(
        repr(dataclasses.replace(config, own_layers=(), options=None)), experiment.origin.package
    )
    return cached_json("probes", key, functools.partial(_probabilities, config))


def model_symptom(record: Record, experiment: Experiment) -> str:
    """A phrase if the model's code computes other outputs than the run recorded, or else ""."""
    known = recorded_code(record).get("probes", {}).get("model")
    has_own = experiment.model.own_slots and not experiment.origin.is_built_in
    may_differ = known and (has_own or edited_files(record, experiment))
    differs = may_differ and distance(known, model_probe(experiment)) > _MODEL_TOLERANCE
    return "the model gives other outputs" if differs else ""


def check_model_code(run: RunFolder, record: Record, experiment: Experiment) -> None:
    """Refuses to use a run's weights in a model that computes otherwise, unless accepted."""
    if not experiment.origin.accepts_code_change and (symptom := model_symptom(record, experiment)):
        raise other_code_error(run, blamed(symptom, edited_files(record, experiment)))


def blamed(symptom: str, edited: str) -> str:
    """The symptom with its cause: the `edited` files, or else something that the code reads."""
    cause = (
        f"a change to {edited}" if edited else "a change to a file or value that your code reads"
    )
    return f"{symptom}, after {cause}"


def _miniature(config: ModelConfig) -> ModelConfig:
    """A model with the same traits that costs little.

    The user's own layers may rely on the real widths, so with those the stacks are cut instead.
    """

    def narrowed(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {"window": min(fields["window"], _WINDOW)} if fields.get("window") else {}

    sizes: dict[str, Any] = {"vocab_size": _VOCAB_SIZE, "dropout": 0.0} | narrowed(vars(config))
    sizes["pattern"] = [each | narrowed(each) for each in config.pattern]
    if config.own_slots:  # A stack of the user's own may name any block, so it keeps them all.
        for name in () if config.own_layer("stack") else ("encoder_layers", "decoder_layers"):
            sizes[name] = min(getattr(config, name), max(2, len(config.pattern)))
    else:
        sizes |= {"d_model": _WIDTH, "d_ff": _WIDTH}
        sizes |= {"d_k": config.key_width, "d_v": config.value_width}
    return dataclasses.replace(config, **sizes)


def _probabilities(config: ModelConfig) -> Probe:
    # NumPy keeps RandomState's sequence the same in every version, unlike JAX's generators.
    noise = np.random.RandomState(0).standard_normal(10_007).astype(np.float32)
    ids = np.arange(within_positions(config, _LENGTH))[None] * 7 % _VOCAB_SIZE

    def weights(path: tuple, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        drawn = np.resize(np.roll(noise, zlib.crc32(name.encode())), leaf.shape)
        return (drawn / config.d_model**0.5 + name.endswith("/scale")).astype(leaf.dtype)

    @full_precision()
    def probabilities(params: Any, ids: jax.Array) -> jax.Array:
        first = init_model(jax.random.key(0), config) if config.own_slots else params
        params = jax.tree.map_with_path(lambda at, x, y: y if is_buffer(at) else x, params, first)
        source = Tokens(ids[:, ::-1]) if config.is_encoder_decoder else None
        # Under `remat` the blocks are scanned, so a deep stack compiles as fast as a shallow one.
        inputs = params, config, Tokens(ids), source, Call(remat=True)
        if config.labels:
            vectors = hidden_states(*inputs, np.float32)
            return jax.nn.sigmoid(label_logits(params, config, vectors, Call()))
        return jax.nn.softmax(apply_model(*inputs))

    params = jax.tree.map_with_path(weights, abstract_parameters(config))
    hasty = {"xla_backend_optimization_level": 0}
    with jax.set_mesh(None):
        found = np.ravel(jax.jit(probabilities, compiler_options=hasty)(params, ids))
    return as_probe(found[:: -(-len(found) // _KEPT_LOGITS)])
