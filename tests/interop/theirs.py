"""Tiny folders as `transformers` writes them, and what it makes of a folder."""

import json

import jax
import numpy as np
import tokenizers

import tformer
from tformer.data.number_words import english
from tformer.inference.generating import Prompt, continue_prompts
from tformer.interop.families import FAMILIES

LAYERS = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24)
GROUPED = LAYERS | dict(num_key_value_heads=1, head_dim=8)
BART = dict(d_model=16, encoder_layers=2, decoder_layers=1, max_position_embeddings=64)
BART |= {
    f"{x}coder_{y}": n for x in ("en", "de") for y, n in (("ffn_dim", 24), ("attention_heads", 2))
}
T5 = dict(d_model=16, d_kv=6, d_ff=24, num_layers=2, num_decoder_layers=1, num_heads=2)
SIZES = {
    "gpt2": dict(n_embd=16, n_layer=2, n_head=2, n_positions=128),
    "llama": LAYERS,
    "t5": T5 | dict(decoder_start_token_id=0),
    **dict.fromkeys(["bart", "marian", "pegasus"], BART | dict(max_position_embeddings=128)),
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "gpt_neox"], LAYERS),
    "distilbert": dict(dim=16, n_layers=2, n_heads=2, hidden_dim=24),
    **dict.fromkeys(["mistral", "mixtral", "qwen2", "qwen3", "gemma3_text"], GROUPED),
    "qwen3_moe": GROUPED | dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8),
}
CORPUS = [f"The cat sat, {english(n)}. Use .NET ? It 's café" for n in range(40)]


def auto_class(model_type):
    import transformers

    kind = "Seq2SeqLM" if model_type in ("t5", "bart", "marian", "pegasus") else "CausalLM"
    return getattr(transformers, f"AutoModelFor{'MaskedLM' if 'bert' in model_type else kind}")


def open_theirs(name):
    import transformers

    kind = transformers.AutoConfig.from_pretrained(name).model_type
    model, faults = auto_class(kind).from_pretrained(
        name, dtype="float32", output_loading_info=True
    )
    assert not faults["missing_keys"]
    return model.eval(), transformers.AutoTokenizer.from_pretrained(name)


def both_logits(ours, theirs, rows):
    """Of a padded batch, at its real tokens."""
    import torch

    width, pad = max(map(len, rows)), getattr(theirs.config, "pad_token_id", None) or 0
    ids = np.array([row + [pad] * (width - len(row)) for row in rows])
    real = np.array([np.arange(width) < len(row) for row in rows]) * 1
    inputs = {"input_ids": ids, "attention_mask": real}
    keywords = {"segment_ids": real}
    if ours.config.is_encoder_decoder:
        inputs["decoder_input_ids"], keywords = (
            ids,
            keywords | {"source": ids, "source_segment_ids": real},
        )
    with torch.no_grad():
        expected = theirs(**jax.tree.map(torch.tensor, inputs)).logits.numpy()
    found = jax.jit(tformer.apply_model, static_argnums=1)(
        ours.params, ours.config, ids, **keywords
    )
    return np.asarray(found)[real > 0], expected[real > 0]


def their_label_logits(name, texts):
    """A classifier's, for each text or pair, which is cut to what the model reads."""
    import torch
    import transformers

    model, faults = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, output_loading_info=True
    )
    assert not faults["missing_keys"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [[x] if isinstance(x, str) else x for x in texts]
    with torch.no_grad():
        inputs = (tokenizer(*row, truncation=True, return_tensors="pt") for row in rows)
        return np.concatenate([model(**each).logits for each in inputs])


def edit_json(path, **keys):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | keys))


def trained_pieces(kind, special):
    """The model in the `tokenizer.json` of a small vocabulary, whose first tokens are `special`."""
    spaces, metaspace = tokenizers.pre_tokenizers, tokenizers.pre_tokenizers.Metaspace()
    alphabet = spaces.ByteLevel.alphabet() if kind == "bytes" else []
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = spaces.ByteLevel(False) if kind == "bytes" else metaspace
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 70, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    model = json.loads(backend.to_str())["model"]
    pieces = sorted(model["vocab"], key=model["vocab"].get)
    if kind == "unigram":
        scored = ((piece, -3 - 0.01 * rank) for rank, piece in enumerate(pieces))
        return {"vocab": [*((token, 0.0) for token in special), *scored]}
    if kind == "words":
        pieces = [x[1:] if x[0] == "▁" else f"##{x}" for x in pieces if x != "▁"] + [*".,?'"]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)] * (kind == "spaced")
    vocab = {piece: token for token, piece in enumerate(dict.fromkeys([*special, *pieces]))}
    return {"vocab": vocab} | (
        {} if kind == "words" else {"merges": [*map(tuple, model["merges"])]}
    )


def write_tokenizer(folder, model_type):
    """One of the family's usual class. Returns it."""
    import transformers

    if model_type == "marian":
        return write_marians_tokenizer(folder)
    angled = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    name, kind, special, keywords = {
        "gpt2": ("GPT2", "bytes", ["<|endoftext|>"], {}),
        **dict.fromkeys(
            ["llama", "mistral", "mixtral"],
            ("Llama", "spaced", ["<unk>", "<s>", "</s>"], {"add_bos_token": True}),
        ),
        "gpt_neox": ("GPTNeoX", "bytes", ["<|endoftext|>", "<|padding|>"], {}),
        **dict.fromkeys(["qwen2", "qwen3", "qwen3_moe"], ("Qwen2", "bytes", ["<|endoftext|>"], {})),
        "gemma3_text": (
            "Gemma",
            "spaced",
            ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"],
            {"add_bos_token": True},
        ),
        "distilbert": ("DistilBert", "words", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], {}),
        "t5": ("T5", "unigram", ["<pad>", "</s>", "<unk>"], {"extra_ids": 2}),
        "pegasus": ("Pegasus", "unigram", ["<pad>", "</s>", "<unk>"], {"offset": 3}),
        "bart": ("Bart", "bytes", angled, {}),
        "roberta": ("Roberta", "bytes", angled, {}),
        "xlm-roberta": ("XLMRoberta", "unigram", angled, {}),
        "bert": ("Bert", "words", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], {}),
    }[model_type]
    made = getattr(transformers, f"{name}Tokenizer")(**trained_pieces(kind, special), **keywords)
    made.save_pretrained(folder)
    return made


def write_marians_tokenizer(folder):
    import sentencepiece
    import transformers

    folder.mkdir(exist_ok=True)
    with (folder / "source.spm").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CORPUS), model_writer=file, vocab_size=45, minloglevel=2
        )
    (folder / "target.spm").write_bytes((folder / "source.spm").read_bytes())
    pieces = map(sentencepiece.SentencePieceProcessor(file.name).id_to_piece, range(3, 45))
    ids = {piece: token for token, piece in enumerate(["</s>", "<unk>", *pieces, "<pad>"])}
    (folder / "vocab.json").write_text(json.dumps(ids))
    names = ("source.spm", "target.spm", "vocab.json")
    made = transformers.MarianTokenizer(*(str(folder / name) for name in names))
    made.save_pretrained(folder)
    return made


def write_folder(folder, model_type, seed=0, spare_rows=4, **keys):
    """A model with random weights, and its tokenizer."""
    import torch
    import transformers

    tokenizer = write_tokenizer(folder, model_type)
    ids = {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    if model_type == "marian":
        ids |= {"decoder_start_token_id": tokenizer.pad_token_id}
    if model_type in ("marian", "pegasus", "bart"):
        ids |= {"forced_eos_token_id": None}
    keys = SIZES[model_type] | ids | {"vocab_size": len(tokenizer) + spare_rows} | keys
    torch.manual_seed(seed)
    model = auto_class(model_type).from_config(
        transformers.AutoConfig.for_model(model_type, **keys)
    )
    for name, tensor in model.state_dict().items():
        if model_type not in ("marian", "pegasus") or "positions" not in name:
            tensor += 0.3 * torch.randn_like(tensor)
    state = model.state_dict()  # Untied, these are apart in `transformers`, which tformer refuses.
    for name, copies in FAMILIES[model_type].copies.items():
        for copy in copies:
            state[copy].copy_(state[name])
    model.save_pretrained(folder)
    return folder


def framed(ours, text):
    """The ids that tformer's first stack reads."""
    frame = ours.tokenizer.as_source if ours.config.encoder_layers else ours.tokenizer.as_prompt
    return frame(ours.tokenizer.encode(ours.as_read(ours.prefix + text)))


def our_text(ours, text, **decode):
    """A translation, or a prompt with its continuation."""
    if ours.config.is_encoder_decoder:
        return ours.translate([text], **decode)[0]
    ids = ours.tokenizer.encode(text)
    [draft] = continue_prompts(
        ours._ready_to("generate", **decode), [Prompt.of(ours.tokenizer, ids)]
    )
    return ours.tokenizer.decode(ids + draft.new)


def their_text(theirs, tokenizer, text, **settings):
    """The same from `generate`, for a text or its inputs."""
    inputs = text
    if isinstance(text, str):
        inputs = tokenizer(text, return_tensors="pt", return_token_type_ids=False)
    ids = theirs.generate(**inputs, **settings)[0].tolist()
    ends = np.ravel(settings.get("eos_token_id", theirs.generation_config.eos_token_id))
    ids = [x for x in ids[: -1 if ids[-1] in ends else None] if x < len(tokenizer)]
    text = tokenizer.decode(ids, skip_special_tokens=True)
    return " ".join(text.splitlines()) if theirs.config.is_encoder_decoder else text
