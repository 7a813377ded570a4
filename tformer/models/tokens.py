"""A stack's input: token ids, with the segments and positions that go with them."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from tformer.config.model import ModelConfig
from tformer.errors import InputError
from tformer.layers.placing import count_positions


@struct.dataclass
class Tokens:
    """Segment id 0 is padding. Without segment ids, each row is one whole sequence."""

    ids: Int[Array, "... length"]
    segment_ids: Int[Array, "... length"] | None = None
    given_positions: Int[Array, "... length"] | None = None

    @property
    def positions(self) -> Int[Array, "... length"]:
        """The positions as given, or else counted within each segment."""
        return count_positions(self.ids.shape[-1], self.segment_ids, self.given_positions)


def checked_tokens(
    config: ModelConfig, name: str, ids: Array, segment_ids: Array | None, positions: Array | None
) -> Tokens:
    """Refuses what a caller's arrays get wrong. Values are checked wherever they are concrete."""
    # Keeps concrete what does not depend on a traced argument, such as the length under `jit`.
    with jax.ensure_compile_time_eval():
        arrays = [None if x is None else jnp.asarray(x) for x in (ids, segment_ids, positions)]
        tokens = Tokens(*arrays)  # type: ignore[arg-type]
        if not jnp.issubdtype(tokens.ids.dtype, jnp.integer) or tokens.ids.shape[-1:] in ((), (0,)):
            raise InputError(
                f"{name} must be integer ids of shape [..., length], with a length of at least 1, "
                f"not {tokens.ids.dtype} of shape {tokens.ids.shape}"
            )
        for label, array in zip(("segment ids", "positions"), arrays[1:], strict=True):
            if array is not None and array.shape != tokens.ids.shape[-array.ndim :]:
                raise InputError(
                    f"{name} has shape {tokens.ids.shape}, but its {label} have {array.shape}"
                )
        _check_range(ids, config.vocab_size or 2**31, f"{name} has id", "model.vocab_size")
        if config.positions == "learned":
            limit = config.max_positions
            _check_range(tokens.positions, limit, f"{name} has position", "model.max_positions")
    return tokens


def _check_range(values: Array, limit: int, subject: str, field: str) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return
    concrete = np.asarray(values)
    outside = concrete[(concrete < 0) | (concrete >= limit)]
    if outside.size:
        raise InputError(f"{subject} {outside[0]}, outside 0 to {limit - 1} ({field}={limit})")


def within_positions(config: ModelConfig, length: int) -> int:
    """`length`, or fewer if the model's table of positions is shorter."""
    return min(length, config.max_positions) if config.positions == "learned" else length
