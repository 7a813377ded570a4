"""BERT, RoBERTa and DistilBERT."""

import dataclasses

from tformer.interop.family import Classifier, Family, attention, blocks


def _body(prefix: str) -> dict[str, str]:
    parts = "self.query self.key self.value output.dense"
    return {
        "embedding/tokens": f"{prefix}.embeddings.word_embeddings.weight",
        "encoder/positions": f"{prefix}.embeddings.position_embeddings",
        "encoder/token_types": f"{prefix}.embeddings.token_type_embeddings.weight",
        "encoder/embedding_norm": f"{prefix}.embeddings.LayerNorm",
        **blocks(
            "encoder",
            f"{prefix}.encoder.layer",
            self_attention=attention("attention.{}", parts, "attention.output.LayerNorm"),
            feed_forward={
                "expand": "intermediate.dense",
                "contract": "output.dense",
                "norm": "output.LayerNorm",
            },
        ),
    }


BERT = Family(
    model_type="bert",
    architecture="BertForMaskedLM",
    tokenizer_class="BertTokenizer",
    traits=dict(
        decoder_layers=0,
        positions="learned",
        embedding_scale=1,
        embedding_norm=True,
        output_transform=True,
        logit_bias=True,
    ),
    keys={
        "vocab_size": ("vocab_size", 30522),
        "hidden_size": ("d_model", 768),
        "intermediate_size": ("d_ff", 3072),
        "num_attention_heads": ("num_heads", 12),
        "num_hidden_layers": ("encoder_layers", 12),
        "max_position_embeddings": ("max_positions", 512),
        "type_vocab_size": ("token_types", 2),
        "hidden_act": ("activation", "gelu"),
        "layer_norm_eps": ("norm_epsilon", 1e-12),
        "hidden_dropout_prob": ("dropout", 0.1),
        "attention_probs_dropout_prob": ("attention_dropout", 0.1),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    fixed={
        "is_decoder": False,
        "add_cross_attention": False,
        "position_embedding_type": "absolute",
    },
    token_ids={"pad_token_id": 0},
    write_rest=lambda config: {"type_vocab_size": config.token_types or 2},
    names=_body("bert")
    | {
        "embedding/output": "cls.predictions.decoder.weight",
        "embedding/bias": "cls.predictions.bias",
        "embedding/transform": "cls.predictions.transform.dense",
        "embedding/transform_norm": "cls.predictions.transform.LayerNorm",
    },
    prefix="bert.",
    copies={"cls.predictions.bias": ("cls.predictions.decoder.bias",)},
    skipped=r"embeddings\.\w+_ids|(pooler|cls\.seq_relationship|classifier|qa_outputs)\..*",
    head=r"(cls\.predictions|lm_head)\..*",
    with_head="MaskedLM|PreTraining",
    classifier=Classifier("Bert", "classifier", "bert.pooler.dense", "tanh"),
)
ROBERTA = dataclasses.replace(
    BERT,
    model_type="roberta",
    architecture="RobertaForMaskedLM",
    tokenizer_class="RobertaTokenizer",
    keys=BERT.keys | {"vocab_size": ("vocab_size", 50265)},
    fixed=BERT.fixed | {"hidden_act": "gelu"},  # Its head uses GELU, whatever the blocks use.
    token_ids={"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
    names=_body("roberta")
    | {
        "embedding/output": "lm_head.decoder.weight",
        "embedding/bias": "lm_head.bias",
        "embedding/transform": "lm_head.dense",
        "embedding/transform_norm": "lm_head.layer_norm",
    },
    prefix="roberta.",
    copies={"lm_head.bias": ("lm_head.decoder.bias",)},
    unused_positions=lambda keys: keys["pad_token_id"] + 1,
    counts_unused=True,
    classifier=Classifier("Roberta", "classifier.out_proj", "classifier.dense", "tanh"),
    pad_id=1,  # RoBERTa differs from BERT only in that its positions start after this id.
)
XLM_ROBERTA = dataclasses.replace(
    ROBERTA,
    model_type="xlm-roberta",
    architecture="XLMRobertaForMaskedLM",
    tokenizer_class="XLMRobertaTokenizer",
    classifier=Classifier("XLMRoberta", "classifier.out_proj", "classifier.dense", "tanh"),
)
DISTILBERT = Family(
    model_type="distilbert",
    architecture="DistilBertForMaskedLM",
    tokenizer_class="BertTokenizer",
    traits=BERT.traits | dict(norm_epsilon=1e-12),
    keys={
        "vocab_size": ("vocab_size", 30522),
        "dim": ("d_model", 768),
        "hidden_dim": ("d_ff", 3072),
        "n_heads": ("num_heads", 12),
        "n_layers": ("encoder_layers", 6),
        "max_position_embeddings": ("max_positions", 512),
        "activation": ("activation", "gelu"),
        "dropout": ("dropout", 0.1),
        "attention_dropout": ("attention_dropout", 0.1),
        "tie_word_embeddings": ("tie_embeddings", True),
    },
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    fixed={"is_decoder": False},
    token_ids={"pad_token_id": 0},
    names={
        "embedding/tokens": "distilbert.embeddings.word_embeddings.weight",
        "embedding/output": "vocab_projector.weight",
        "embedding/bias": "vocab_projector.bias",
        "embedding/transform": "vocab_transform",
        "embedding/transform_norm": "vocab_layer_norm",
        "encoder/positions": "distilbert.embeddings.position_embeddings",
        "encoder/embedding_norm": "distilbert.embeddings.LayerNorm",
        **blocks(
            "encoder",
            "distilbert.transformer.layer",
            self_attention=attention("attention.{}_lin", "q k v out", "sa_layer_norm"),
            feed_forward={
                "expand": "ffn.lin1",
                "contract": "ffn.lin2",
                "norm": "output_layer_norm",
            },
        ),
    },
    prefix="distilbert.",
    skipped=r"embeddings\.position_ids|(pre_classifier|classifier|qa_outputs)\..*",
    head=r"vocab_.*",
    with_head="MaskedLM",
    classifier=Classifier("DistilBert", "classifier", "pre_classifier", "relu"),
)
