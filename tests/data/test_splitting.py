import numpy as np
import pytest
import tokenizers

import tformer
from tests.helpers import tiny_experiment
from tformer.data.packing.splitting import _splits

KINDS = {
    "pairs": {},
    "padded": {"data.max_length": 120, "data.max_rows": 3},
    "prompts": {"model.encoder_layers": 0},
    "documents": {"model.encoder_layers": 0, "data.source": "", "data.target": ""},
}


def task_of(corpus_dir, kind, changes):
    files = {"data.train": "train.nl", "data.valid": "valid.nl", "data.test": ""}
    changes = KINDS[kind] | (files if kind == "documents" else {}) | changes
    return tformer.text_task(tformer.load_experiment(tiny_experiment(corpus_dir), changes))


def texts(task, ids, segment_ids, kept=True):
    """What each segment of each row spells."""
    return [
        task.tokenizer.decode(ids[row][((segment_ids == segment) & kept)[row]])
        for row in range(len(ids))
        for segment in range(1, segment_ids[row].max() + 1)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_batch_spells_and_scores_the_same_text_in_more_tokens(corpus_dir, kind):
    task = task_of(corpus_dir, kind, {"train.split_rate": 0.1})
    whole, split = task_of(corpus_dir, kind, {}).batch(3), task.batch(3)

    def spelt(batch):
        ids, is_scored = batch["segment_ids"], batch["weights"] > 0
        found = [texts(task, batch["tokens"], ids), texts(task, batch["targets"], ids, is_scored)]
        if "source" in batch:
            found.append(texts(task, batch["source"], batch["source_segment_ids"]))
        return found

    assert spelt(split) == spelt(whole)
    for name in {"segment_ids", "source_segment_ids"} & whole.keys():
        before, after = ((batch[name] > 0).sum(1) for batch in (whole, split))
        np.testing.assert_allclose(after, 1.1 * before, atol=0.51)
    goes_on = (np.diff(split["segment_ids"]) == 0) & (split["weights"][:, :-1] > 0)
    np.testing.assert_equal(split["targets"][:, :-1][goes_on], split["tokens"][:, 1:][goes_on])


def test_a_row_is_split_alike_in_any_part_of_the_batch(corpus_dir):
    task = task_of(corpus_dir, "pairs", {"train.split_rate": 0.2})
    whole, part = task.batch(2), task.batch(2, slice(1, 3))
    np.testing.assert_equal(part, {name: x[1:3] for name, x in whole.items()})


def test_a_word_is_not_split_into_two_words(tmp_path):
    vocabulary = {x: at for at, x in enumerate(["[UNK]", "play", "ing", "playing"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert _splits(tformer.Tokenizer(tmp_path / "tokenizer.json")) == []


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tokenizer.kind": "characters"}, "needs subwords"),
        ({"model.positions": "learned", "model.max_positions": 40}, "a text to 48 tokens"),
        ({"model.decoder_layers": 0, "data.source": ""}, "is for translation"),
    ],
)
def test_what_cannot_be_split_is_refused(corpus_dir, changes, cause):
    with pytest.raises(tformer.ConfigError, match=cause):
        task_of(corpus_dir, "pairs", changes | {"train.split_rate": 0.1})
