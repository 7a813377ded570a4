"""What every variant of the model must keep to, as a test that users can run on their own."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from tformer.api.model import apply_model, init_cache
from tformer.config.model import Layer, ModelConfig
from tformer.errors import ConfigError, InputError, one_line
from tformer.kernels.implementation import full_precision
from tformer.layers.buffers import is_buffer
from tformer.layers.cache import Cache
from tformer.layers.call import Aux
from tformer.layers.linear import Params
from tformer.models.decoder import decode_step, for_beams
from tformer.models.tokens import within_positions
from tformer.models.transformer import init_model

CAUSALITY = "a later token (causality)"

_VOCAB_SIZE, _LENGTH, _DECODED, _LONG = 29, 8, 140, 256
_EXTRA = 4  # Places of padding, or of other sequences.
_STARTS = {"padding before": _EXTRA, "padding after": 0, "packing": _EXTRA // 2}
_TOLERANCE = 1e-4  # Of the largest value.


def check_contract(config: ModelConfig, *, side_input: Any = None) -> None:
    """Raises a `ConfigError` that names each property that a model of this config breaks.

    - Causality: a later token changes no earlier logit, in rows of 8 and 256 tokens, and at each
      `call.layer` of the model.
    - Padding, packing: what lies before or after a sequence changes none of its logits.
    - Decoding step by step gives the logits of the full pass: after a padded prompt, with padding
      between steps, and whatever the other beams hold. So a layer that mixes tokens needs state.
    - Gradients are finite, even beside a row of nothing but padding, and the same under `remat`,
      added losses included. Forward mode agrees with them, and second derivatives are finite.

    The stacks are cut or lengthened to hold each block of `model.pattern`, unless `model.stack` is
    your own. `side_input` is that of one example, for layers that read one.

    >>> sizes = dict(d_model=16, d_ff=32, num_heads=2, encoder_layers=0, decoder_layers=1)
    >>> tformer.check_contract(tformer.ModelConfig(**sizes, window=4))
    """
    probe = _Probe.of(config, side_input)
    with jax.default_matmul_precision("highest"):
        faults = probe.logit_faults(whole=True) + probe.derivative_faults()
    if faults:
        raise ConfigError(f"the model breaks its contract: {'; '.join(faults)}")


def quick_faults(config: ModelConfig) -> list[str]:
    """The cheap part of the contract, which needs no derivative and no decoding."""
    return _quick_faults(dataclasses.replace(config, vocab_size=None))


@functools.lru_cache(maxsize=16)
def _quick_faults(config: ModelConfig) -> list[str]:
    with jax.default_matmul_precision("highest"):
        return _Probe.of(config, None).logit_faults(whole=False)


@functools.lru_cache(maxsize=16)
def decoding_fault(config: ModelConfig) -> str:
    """A phrase on how decoding with the cache differs from the full pass, or "" if it does not."""
    with jax.default_matmul_precision("highest"), jax.set_mesh(None):
        return _Probe.of(config, None).decoding_fault()


@dataclasses.dataclass(frozen=True)
class _Probe:
    """A small model with random weights, and one sequence to give it in several ways."""

    params: Params
    config: ModelConfig
    tokens: np.ndarray
    source: np.ndarray | None
    side_input: Any
    real_depth: int

    @staticmethod
    def of(config: ModelConfig, side_input: Any) -> "_Probe":
        """The probe for a config: two blocks deep where the model has several, or one period."""

        def depth(layers: int) -> int:
            if config.own_layer("stack"):  # It may name any block.
                return layers
            return layers and max(min(layers, 2), len(config.pattern))

        depths = {
            name: depth(getattr(config, name)) for name in ("encoder_layers", "decoder_layers")
        }
        real_depth = config.decoder_layers
        config = dataclasses.replace(config, vocab_size=_VOCAB_SIZE, **depths)  # type: ignore[arg-type]
        random = np.random.RandomState(0)

        def moved(path: tuple, leaf: Array) -> Any:
            """Moves a parameter from its start, where a one or a zero might hide a fault."""
            spread = min(0.1, config.d_model**-0.5)
            noise = np.float32(spread * random.standard_normal(leaf.shape))
            return leaf if is_buffer(path) else np.asarray(leaf) + noise

        first = _compiled(lambda: init_model(jax.random.key(0), config))
        params = jax.tree.map_with_path(moved, first)
        tokens = 1 + random.permutation(_VOCAB_SIZE - 1)[: within_positions(config, _LENGTH)]
        source = 1 + random.permutation(_VOCAB_SIZE - 1)[: len(tokens) // 2 + 1]
        read = source if config.is_encoder_decoder else None
        return _Probe(params, config, tokens, read, side_input, real_depth)

    def logit_faults(self, whole: bool) -> list[str]:
        """Each way to read the sequence that gives other logits than reading it alone."""
        alone, found = _compiled(functools.partial(self._logits, whole), self.params)
        errors = {name: np.abs(logits - alone).max() for name, logits in found.items()}
        if self.config.decoder_layers and self.config.own_slots:
            far = self._at_each_depth(_Probe._far_leak).max()
            errors[CAUSALITY] = np.maximum(errors[CAUSALITY], far)
        return [
            f"{name} changes a logit by {error:.2g}"
            for name, error in errors.items()
            if not error <= _TOLERANCE * np.abs(alone).max()
        ]

    def decoding_fault(self) -> str:
        """What is wrong with decoding a long sequence, beside another beam, at any depth."""
        random = np.random.RandomState(0)
        tokens = random.randint(1, _VOCAB_SIZE, within_positions(self.config, _DECODED))
        long = dataclasses.replace(self, tokens=tokens)

        def whole(probe: _Probe, params: Params) -> Array:
            return probe._apply(params, tokens[None], self._sources(1))[0][0]

        alone = long._at_each_depth(whole)
        try:
            error = np.abs(long._at_each_depth(lambda x, y: x._decoded(y, 2)) - alone).max()
        except (TypeError, ValueError) as failure:
            return f"cached decoding fails ({one_line(failure)})"
        is_same = error <= _TOLERANCE * np.abs(alone).max()
        return "" if is_same else f"cached decoding changes a logit by {error:.2g}"

    def derivative_faults(self) -> list[str]:
        """What is wrong with the derivatives of all the rows' logits and added losses."""
        params = jax.tree.map_with_path(lambda at, x: None if is_buffer(at) else x, self.params)
        gradient = _compiled(jax.grad(self._total), params)
        if not _is_finite(gradient):
            return ["the gradients are NaN or infinite, in a batch that has a row of padding"]
        faults, size = [], optax.tree.norm(gradient)
        again = _compiled(jax.grad(functools.partial(self._total, remat=True)), params)
        if not optax.tree.norm(optax.tree.sub(again, gradient)) <= 10 * _TOLERANCE * size:
            faults.append("remat changes the gradients")

        def along_gradient(params: Params, direction: Params) -> list[Any]:
            functions = self._total, jax.grad(self._total)
            return [jax.jvp(each, (params,), (direction,))[1] for each in functions]

        try:
            slope, second = _compiled(along_gradient, params, optax.tree.scale(1 / size, gradient))
        except (TypeError, InputError, NotImplementedError) as error:
            return [*faults, f"forward mode fails ({one_line(error)})"]
        if not abs(slope - size) <= 10 * _TOLERANCE * size:
            faults.append("forward mode disagrees with the gradients")
        return faults + ["the second derivatives are NaN or infinite"] * (not _is_finite(second))

    def _logits(self, whole: bool, params: Params) -> tuple[Array, dict[str, Array]]:
        """The sequence's logits when it is alone, and when it is read in each other way."""
        length, found = len(self.tokens), collections.OrderedDict[str, Array]()
        [alone], _ = self._apply(params, self.tokens[None], self._sources(1))
        logits, _ = self._among_others(params)
        for row, (name, start) in enumerate(_STARTS.items()):
            found[name] = logits[row, start : start + length]
        if self.config.decoder_layers:
            is_kept = np.tri(length - 1, length, dtype=bool)  # Each row has another ending.
            logits, _ = self._apply(params, self.tokens * is_kept, self._sources(length - 1))
            found[CAUSALITY] = jnp.where(is_kept[..., None], logits, alone)
        if self.config.decoder_layers and whole:
            found["cached decoding"] = self._decoded(params, 1)
            found["another beam"] = self._decoded(params, 2)
            found["padding between decoding steps"] = self._decoded(params, 1, padding=1)
        return alone, found

    def _far_leak(self, params: Params) -> Array:
        """How far the second half of a long row moves the logits of the first."""
        length = within_positions(self.config, _LONG)
        kept, rows = length // 2 | 1, np.resize(self.tokens, (2, length))  # Odd, to cut any chunk.
        rows[1, kept:] = 0
        logits, _ = self._apply(params, rows, self._sources(2))
        return jnp.abs(logits[0, :kept] - logits[1, :kept]).max()

    def _at_each_depth(self, function: Callable[["_Probe", Params], Array]) -> np.ndarray:
        """`function(probe, params)`, as its blocks stand for each part of the real stack."""

        def from_layer(params: Params, first: Array) -> Array:
            layers = [_deeper(layer, first) for layer in self.config.own_layers]
            config = dataclasses.replace(self.config, own_layers=layers)
            return function(dataclasses.replace(self, config=config), params)

        firsts = np.arange(0, self.real_depth, self.config.decoder_layers)
        return _compiled(
            lambda params: jax.lax.map(functools.partial(from_layer, params), firsts), self.params
        )

    def _among_others(self, params: Params, remat: bool = False) -> tuple[Array, Aux]:
        """The logits of the sequence beside padding or other sequences, and of an empty row."""

        def rows(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            placed = [np.pad(ids, (start, _EXTRA - start)) for start in _STARTS.values()]
            rows = np.array([*placed, 0 * placed[0]])
            segment_ids = np.where(rows > 0, 2, 0)
            segment_ids[2, : _EXTRA // 2], segment_ids[2, -_EXTRA // 2 :] = 1, 3
            return rows, segment_ids

        ids, segment_ids = rows(self.tokens)
        source, source_ids = (None, None) if self.source is None else rows(self.source)
        keywords = {"segment_ids": segment_ids, "source_segment_ids": source_ids, "remat": remat}
        logits, aux = self._apply(params, ids, source, **keywords)
        return jnp.where(segment_ids[..., None] > 0, logits, 0), aux

    def _total(self, trained: Params, remat: bool = False) -> Array:
        params = jax.tree.map(lambda x, new: x if new is None else new, self.params, trained)
        logits, aux = self._among_others(params, remat)
        return jnp.sin(logits).mean() + sum(aux.losses.values())

    def _decoded(self, params: Params, beams: int, padding: int = 0) -> Array:
        """The logits from decoding a padded prompt and then single tokens, as the beams swap."""
        config, (prompt, rest) = self.config, np.split(self.tokens, [len(self.tokens) // 2])
        given = {"source": self._sources(1), "side_input": self._side_input(1)}
        cache = init_cache(params, config, 1, len(self.tokens) + 2, **given)
        padded = np.pad(prompt, (_EXTRA, 0))[None]
        first, cache = decode_step(params, config, cache, jnp.asarray(padded), jnp.asarray(padded))

        def step(cache: Cache, inputs: tuple[Any, Any]) -> tuple[Cache, Array]:
            token, beam = inputs
            tokens = jnp.where(jnp.arange(beams) == beam, token, 0)[:, None]
            tokens = jnp.pad(tokens, ((0, 0), (padding, 0)))
            logits, cache = decode_step(params, config, cache, tokens, tokens if padding else None)
            return cache.reordered(jnp.arange(beams)[::-1]), logits[beam, -1]

        _, later = jax.lax.scan(step, for_beams(cache, beams), (rest, np.arange(len(rest)) % beams))
        return jnp.concatenate([first[0, _EXTRA:], later])

    def _apply(
        self, params: Params, tokens: Any, source: Any, **keywords: Any
    ) -> tuple[Array, Aux]:
        keywords |= {"side_input": self._side_input(len(tokens)), "return_aux": True}
        return apply_model(params, self.config, tokens, source, **keywords)

    def _side_input(self, rows: int) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x)[None].repeat(rows, 0), self.side_input)

    def _sources(self, rows: int) -> Any:
        return None if self.source is None else np.tile(self.source, (rows, 1))


def _deeper(layer: Layer, first: Array) -> Layer:
    """The layer as it acts `first` blocks further up in a stack."""

    def apply(*arguments: Any) -> Any:
        *inputs, call = arguments
        return layer.apply(*inputs, dataclasses.replace(call, layer=first + call.layer))

    return dataclasses.replace(layer, apply=apply)


@full_precision()
def _compiled(function: Callable, *arguments: Any) -> Any:
    """Calls the function under `jit`. It runs only once, so the compiler need not try hard."""
    hasty = {"xla_backend_optimization_level": 0}
    return jax.device_get(jax.jit(function, compiler_options=hasty)(*arguments))


def _is_finite(tree: Params) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))
