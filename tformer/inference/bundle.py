"""All that inference needs of a model: its weights, config, tokenizer and settings."""

import dataclasses

from tformer.config.model import ModelConfig
from tformer.config.sections import DecodeConfig
from tformer.data.lengths import Lengths
from tformer.data.normalizing import normalized
from tformer.data.tokenizer import Tokenizer
from tformer.inference.ensemble import Member
from tformer.interop.generation import Rules
from tformer.layers.linear import Params
from tformer.layers.taps import Tap, no_tap
from tformer.models.tokens import within_positions


@dataclasses.dataclass(frozen=True, eq=False)
class ModelBundle:
    """What inference reads of a model. Its subclass `Model` documents the fields."""

    params: Params = dataclasses.field(repr=False)
    config: ModelConfig
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    _: dataclasses.KW_ONLY
    decode: DecodeConfig = DecodeConfig()
    context: int = 512
    prefix: str = ""
    lengths: Lengths = Lengths()
    rules: Rules = dataclasses.field(default=Rules(), repr=False)
    normalizes: bool = False
    tap: Tap = dataclasses.field(default=no_tap, repr=False)
    others: tuple[Member, ...] = dataclasses.field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "context", self.within_positions(self.context))

    @property
    def members(self) -> list[Member]:
        """This model, and the `others` of its ensemble."""
        return [Member(self.params, self.config), *self.others]

    def within_positions(self, length: int) -> int:
        """`length`, or fewer if a member's table of positions is shorter."""
        return min(within_positions(member.config, length) for member in self.members)

    def as_read(self, text: str) -> str:
        """The text as the tokenizer is given it."""
        return normalized(text) if self.normalizes else text
