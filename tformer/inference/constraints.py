"""Which tokens a translation may go on with."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from tformer.data.tokenizer import Tokenizer
from tformer.decoding.search import Rows


@struct.dataclass
class Constraints:
    """`is_visible` is None if a translation may be blank."""

    start: tuple[int, ...] = struct.field(pytree_node=False)
    end_id: int = struct.field(pytree_node=False)
    is_text: Bool[Array, " vocab"]
    is_visible: Bool[Array, " vocab"] | None

    def log_probs(self, logits: Float[Array, "batch beams vocab"], rows: Rows) -> Array:
        """Under which the opening is forced, and no output is blank.

        The first token may be invisible, as a lone space before a rare character is, but not the
        end. The next must then be visible.
        """
        allowed, position = self.is_text[None, None], rows.position[:, None, None]
        if self.is_visible is not None:
            written = jnp.arange(rows.tokens.shape[-1])[None, None] < position
            shown = (self.is_visible[rows.tokens] & written).any(-1, keepdims=True)
            overdue = (position > 0) | (rows.limits[:, None, None] == 1)
            opening = jnp.where(overdue, self.is_visible, self.is_text.at[self.end_id].set(False))
            allowed = jnp.where(shown, allowed, opening)
        log_probs = jnp.where(allowed, jax.nn.log_softmax(logits), -jnp.inf)
        for place, token in enumerate(self.start[1:]):
            forced = jnp.where(jnp.arange(len(self.is_text)) == token, 0, -jnp.inf)
            log_probs = jnp.where(position == place, forced, log_probs)
        return log_probs


@functools.lru_cache(maxsize=4)
def constraints_of(tokenizer: Tokenizer) -> Constraints:
    """Those that its roles ask for."""
    roles, ids, visible = tokenizer.roles, range(tokenizer.vocab_size), None
    if roles.never_blank:
        texts = (tokenizer.decode([token]) for token in ids)
        visible = np.array([any(x.isprintable() and x != " " for x in text) for text in texts])
    masks = jax.device_put((~np.isin(ids, roles.banned), visible))
    return Constraints(tuple(roles.start), tokenizer.end_id, *masks)
