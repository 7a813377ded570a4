"""Each family's names and traits. An export takes the first that can express its config."""

from tformer.interop.families.bart import BART, MARIAN, PEGASUS
from tformer.interop.families.bert import BERT, ROBERTA, XLM_ROBERTA
from tformer.interop.families.gpt2 import GPT2
from tformer.interop.families.llama import LLAMA
from tformer.interop.families.t5 import T5

FAMILIES = {
    family.model_type: family
    for family in (GPT2, LLAMA, T5, BART, MARIAN, PEGASUS, ROBERTA, BERT, XLM_ROBERTA)
}
