"""What a model learns from text. Each objective is one module, and `objective_for` chooses."""

from tformer.config.model import ModelConfig
from tformer.config.objectives import objective_spec
from tformer.tasks.classification import Classification
from tformer.tasks.masked_lm import MaskedLM
from tformer.tasks.next_token import NextToken
from tformer.tasks.objective import Objective
from tformer.tasks.translation import Translation

OBJECTIVES = {
    each.spec.name: each for each in (Translation(), NextToken(), MaskedLM(), Classification())
}


def objective_for(model: ModelConfig, name: str | None = None) -> Objective:
    """The objective that `train.objective` names, or else that of the model's labels or stacks."""
    return OBJECTIVES[objective_spec(model, name).name]
