"""The last argument of every layer: what it may read beside its input, and what it hands back."""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from tformer.errors import InputError
from tformer.kernels.implementation import Implementation
from tformer.layers.cache import Cache, KeyValues
from tformer.layers.masks import MaskRule
from tformer.layers.taps import Tap, no_tap, under


@struct.dataclass
class Aux:
    """The `losses` and the `metrics` that layers have added, by name, each summed over the layers.

    `shares` holds what `Call.add_shares` logs. For each name and count n it has an array of [2, n]:
    the sums over the layers, and how many layers have added to them.
    """

    losses: dict[str, Float[Array, ""]] = dataclasses.field(default_factory=dict)
    sums: dict[str, Float[Array, ""]] = dataclasses.field(default_factory=dict)
    shares: dict[tuple[str, int], Float[Array, "2 n"]] = dataclasses.field(default_factory=dict)

    @property
    def metrics(self) -> dict[str, Float[Array, ""]]:
        """The sums, and as `name/i` each share's mean over the layers that have it."""
        pairs = collections.defaultdict[str, Any](int)
        for (name, _), columns in self.shares.items():
            for index, pair in enumerate(columns.T):
                pairs[f"{name}/{index}"] += pair
        return self.sums | {name: total / count for name, (total, count) in pairs.items()}

    def add(self, other: "Aux") -> None:
        """Adds each of the other's values to the one of the same name."""
        for own, new in zip(vars(self).values(), vars(other).values(), strict=True):
            own |= {name: own.get(name, 0) + value for name, value in new.items()}
        for name in self.losses.keys() & self.sums.keys():
            raise InputError(f"a loss and a metric are both named {name!r}: a loss is logged too")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call:
    """The last argument of every layer: where it is called, and how.

    - `layer` is the block's index in its stack, from 0. It is an array, so that a stack can scan.
    - `stack_input` is what the first block read, and `side_input` whatever the caller passed.
    - `input` is for an attention: the vectors from which its queries were made.
    - `bias` is for the scores. It and `mask` concern cross-attention where `cross` is True.
    - `key_positions` are those of the keys, which while decoding need not be in order.
    - `angles` are RoPE's, for `rotate`, or None if the model has no RoPE.
    - `dropout_key` is None outside training, and in training has a key for each row.
    - `tap(name, value)` offers a value to the caller's tap, under this layer's own path.

    Its other fields are not public.
    """

    layer: Int[Array, ""] = dataclasses.field(default_factory=lambda: jnp.int32(0))
    stack_input: Float[Array, "... length d_model"] | None = None
    side_input: Any = None
    input: Float[Array, "... length d_model"] | None = None
    cross: bool = False
    key_positions: Array | None = None
    bias: Float[Array, "... heads q k"] | None = None
    angles: Float[Array, "... length pairs"] | None = None
    dropout_key: Array | None = None
    implementation: Implementation = "plain"
    tap: Tap = no_tap

    shape: tuple[int, ...] = ()  # Of the tokens: the leading axes, and the length.
    query_positions: Array | None = None
    callers_bias: Float[Array, "... heads q k"] | None = None  # `bias` adds the positions' to it.
    mask_rule: MaskRule = MaskRule()
    memory: Float[Array, "... memory_length d_model"] | None = None
    memory_mask_rule: MaskRule = MaskRule()
    remat: bool = False
    path: str = ""
    block_path: str = ""  # That of the block's first application, whichever this one is.
    cache: Cache | None = None
    aux: Aux = dataclasses.field(default_factory=Aux)
    shared: dict[str, Any] = dataclasses.field(default_factory=dict)
    statistics: dict[str, Array] | None = None  # Only a layer that has an `update` gathers any.
    token_count: Array | None = None  # Of the whole batch, where this call has a part of it.

    @property
    def causal(self) -> bool:
        """Whether a token may see only itself and earlier ones."""
        return self.mask_rule.causal

    @property
    def mask(self) -> Bool[Array, "... 1 q k"] | None:
        """Where a query may attend, given causality, padding, packing and the window, or None."""
        mask = self.mask_rule.dense()
        return None if mask is None else mask[..., None, :, :]

    @property
    def positions(self) -> Array:
        """Each token's position, [..., length], or with coordinates [..., length, coordinates]."""
        assert self.query_positions is not None
        coordinates = self.query_positions.shape[len(self.shape) :]
        return jnp.broadcast_to(self.query_positions, self.shape + coordinates)

    @property
    def segment_ids(self) -> Int[Array, "... length"]:
        """Each token's segment: 0 for padding, and a number for each text that shares the row."""
        ids = self.mask_rule.query_ids
        return jnp.broadcast_to(1 if ids is None else ids, self.shape)

    def read_state(self, initial: Any) -> Any:
        """What this layer wrote in the decoding step before, as a tree like `initial`.

        A row that is at position 0 gets `initial`, and so does every row of a full pass.
        """
        if self.cache is None or self.path not in self.cache.states:
            return initial
        has_begun, kept = self.cache.position > 0, self.cache.states[self.path]

        def choose(kept: Array, initial: Array) -> Array:
            return jax.vmap(jnp.where)(has_begun, kept, jnp.broadcast_to(initial, kept.shape))

        return jax.tree.map(choose, kept, initial)

    def write_state(self, state: Any) -> None:
        """Keeps a tree of arrays, with rows on their first axis, for the next decoding step."""
        if self.cache is None:
            return
        for shape in map(jnp.shape, jax.tree.leaves(state)):
            if shape[:1] != self.shape[:1]:
                raise InputError(
                    f"the state of {self.path} must have its {self.shape[0]} rows on the first "
                    f"axis of each array, and one has shape {shape}"
                )
        self.cache.states[self.path] = state

    def with_past(self, x: Float[Array, "... length n"]) -> Float[Array, "... k n"]:
        """For a mixer with a KV cache of its own: a vector for each key that `mask` is about.

        In a full pass that is `x`. While decoding, `x` joins those of the steps before.
        """
        if self.cache is None:
            return x
        new = KeyValues(key=x[:, None, :, :0].mT, value=x[:, None])
        return self.cache.extend(f"{self.path}/past", new, self.mask_rule, False).value[:, 0]

    def write_shared(self, name: str, value: Any) -> None:
        """Leaves a tree of arrays for the layers that come later in this pass through the stack."""
        self.shared[name] = value

    def read_shared(self, name: str, initial: Any) -> Any:
        """What an earlier layer last wrote under this name in this pass, or else `initial`."""
        return self.shared.get(name, initial)

    def add_statistic(self, name: str, values: ArrayLike) -> None:
        """Gives this layer's `update` the mean of `values` over the training step's real tokens.

        `values` are [..., length], followed by any further axes, which the mean keeps.
        """
        values, axes = jnp.asarray(values, jnp.float32), len(self.shape)
        if self.statistics is None:
            raise InputError(f"nothing reads the statistic {name!r}: give the Layer an update=")
        if values.shape[:axes] != self.shape:
            raise InputError(
                f"the statistic {name!r} must have values for each token, in a shape that starts "
                f"with {self.shape}, and not {values.shape}"
            )
        is_real = jnp.expand_dims(self.segment_ids != 0, range(axes, values.ndim))
        total = jnp.where(is_real, values, 0).sum(range(axes))
        self.statistics[name] = self.statistics.get(name, 0) + total

    def add_loss(self, name: str, values: ArrayLike) -> None:
        """Adds the mean of `values` over the real tokens to the training loss, and logs it.

        `values` are [..., length]; or [..., 1], with one for each row; or a scalar.
        """
        self.aux.add(Aux(losses={name: self._token_mean(name, values)}))

    def add_metric(self, name: str, values: ArrayLike) -> None:
        """Logs the mean of `values` over the real tokens, and leaves the loss as it is."""
        self.aux.add(Aux(sums={name: self._token_mean(name, values)}))

    def add_shares(self, name: str, shares: Float[Array, "... length n"]) -> None:
        """Logs n metrics, `name/0`, `name/1`…, each a mean over the real tokens and the layers."""
        means = jax.vmap(lambda values: self._token_mean(name, values), -1)(shares)
        self.aux.add(Aux(shares={(name, len(means)): jnp.stack([means, jnp.ones_like(means)])}))

    def _token_mean(self, name: str, values: ArrayLike) -> Float[Array, ""]:
        values, is_real = jnp.asarray(values, jnp.float32), self.segment_ids != 0
        if values.shape not in ((), self.shape, (*self.shape[:-1], 1)):
            raise InputError(
                f"{name!r} must have a value for each token, in shape {self.shape}, or one for "
                f"each row, in shape {(*self.shape[:-1], 1)}, and not {values.shape}"
            )
        count = is_real.sum() if self.token_count is None else self.token_count
        return jnp.where(is_real, values, 0).sum() / jnp.maximum(count, 1)

    def within(self, part: str | int, **changes: Any) -> "Call":
        """The call of a part of this layer, whose taps and state lie under the part's name."""
        path = f"{self.path}/{part}".lstrip("/")
        return dataclasses.replace(self, path=path, tap=under(part, self.tap), **changes)

    def reading(self, x: Float[Array, "... length d_model"]) -> "Call":
        """The call for an attention whose queries are made from `x`."""
        return dataclasses.replace(self, input=x)

    def across(self) -> "Call":
        """The call for cross-attention, which has the memory's mask, and no RoPE or bias."""
        rule = self.memory_mask_rule
        return dataclasses.replace(self, cross=True, mask_rule=rule, angles=None, bias=None)
