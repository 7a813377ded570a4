"""What a model learns from text. Each objective is one module, and `objective_for` chooses."""

from tformer.config.model import ModelConfig
from tformer.config.objectives import objective_spec
from tformer.objectives.classification import Classification
from tformer.objectives.masked_lm import MaskedLM
from tformer.objectives.next_token import NextToken
from tformer.objectives.objective import Objective
from tformer.objectives.translation import Translation

OBJECTIVES = {
    each.spec.name: each for each in (Translation(), NextToken(), MaskedLM(), Classification())
}


def objective_for(model: ModelConfig, name: str | None = None) -> Objective:
    """The objective that `train.objective` names, or else that of the model's labels or stacks."""
    return OBJECTIVES[objective_spec(model, name).name]
