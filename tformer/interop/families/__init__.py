"""The supported families, by `model_type`. Of equally good ones, an export takes the first."""

from tformer.interop.families.bart import BART, MARIAN, PEGASUS
from tformer.interop.families.bert import BERT, DISTILBERT, ROBERTA, XLM_ROBERTA
from tformer.interop.families.gemma import GEMMA3_TEXT
from tformer.interop.families.gpt2 import GPT2
from tformer.interop.families.gpt_neox import GPT_NEOX
from tformer.interop.families.llama import LLAMA
from tformer.interop.families.mistral import MISTRAL, MIXTRAL
from tformer.interop.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from tformer.interop.families.t5 import T5

FAMILIES = {
    family.model_type: family
    for family in (
        *(GPT2, LLAMA, T5, BART, MARIAN, PEGASUS, ROBERTA, BERT, XLM_ROBERTA, DISTILBERT),
        *(GPT_NEOX, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, GEMMA3_TEXT),
    )
}
