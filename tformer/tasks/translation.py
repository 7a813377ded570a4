"""Translation: an encoder-decoder predicts each token of a target, given the source."""

import dataclasses
from collections.abc import Sequence

from tformer.config.experiment import Experiment
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.config.sections import DataConfig
from tformer.data.batches import translation
from tformer.data.corpus import Corpus
from tformer.data.lengths import Lengths
from tformer.data.packing.pairs import PackedPairs, pack_pairs
from tformer.data.readers.columns import Example
from tformer.data.scripts import bleu_tokenizer_for
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError, InputError
from tformer.inference.model import Model
from tformer.inference.predicting import joined, predict_texts
from tformer.inference.scoring import longest_side
from tformer.inference.texts import encode_examples
from tformer.inference.translating import translate_lines
from tformer.tasks.objective import (
    Metrics,
    Objective,
    Packed,
    bits_per_byte,
    log_samples,
    mean_loss,
)

_LONGEST_ROW = 4096  # Packing keeps a table of every source length by every target length.


class Translation(Objective):
    """Translation. A batch also has `source` and `source_segment_ids`, which the encoder reads."""

    spec = OBJECTIVE_SPECS["translation"]

    def check(self, experiment: Experiment) -> None:
        """Refuses rows that are too long to pack pairs into."""
        if experiment.data.max_length > _LONGEST_ROW:
            raise ConfigError(f"an encoder-decoder's data.max_length can be {_LONGEST_ROW} at most")

    def pack(self, experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer) -> Packed:
        """Whole pairs, with the sources in rows of their own."""
        return pack_pairs(experiment, corpus, tokenizer, source_rows=True)

    def lengths(self, experiment: Experiment, packed: Packed, valid: Sequence[Example]) -> Lengths:
        """The longest source, and how long a translation is for the length of its source."""
        assert isinstance(packed, PackedPairs)
        found = packed.lengths([source for source, _ in valid])
        # A model that started from another can still read what that one could.
        return dataclasses.replace(found, source=max(found.source, experiment.data.context or 0))

    def evaluate(
        self,
        model: Model,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The loss on all pairs, and BLEU and chrF: on all if `final`, and else on a sample."""
        most, encoded = longest_side(model), encode_examples(model, examples)
        kept = [index for index, pair in enumerate(encoded) if max(map(len, pair)) < most]
        if not kept:
            raise InputError(f"every pair to evaluate has more than {most} tokens")
        pairs = [[translation(*encoded[index], model.tokenizer)] for index in kept]
        found = joined(predict_texts(model, pairs))
        bits = bits_per_byte(found, (examples[index][-1] for index in kept))
        metrics = {"loss": mean_loss(found), "bits_per_byte": bits}
        samples = len(examples) if final else experiment.train.eval_samples
        if not samples:
            return metrics
        stride = max(1, len(examples) // samples)  # A corpus may be sorted by length.
        sources, references = zip(*examples[::stride][:samples], strict=True)
        translated = translate_lines(model, sources)
        scores = translation_scores(outputs := translated.lines, references, experiment.data)
        if final:
            counts = {"cut_outputs": len(translated.cut), "split_sources": translated.split}
            counts["dropped_from_loss"] = len(examples) - len(kept)
            texts = {"sources": [*sources], "translations": outputs, "references": [*references]}
            return metrics | scores | counts | texts
        log_samples(sources, outputs, references)
        defined = (key for key in ("bleu", "chrf", "exact_match") if scores[key] is not None)
        return metrics | {f"sample_{key}": scores[key] for key in defined}


def translation_scores(
    outputs: Sequence[str], references: Sequence[str], data: DataConfig
) -> Metrics:
    """What `sacrebleu` gives on the raw text, and the share of lines that are exactly right.

    BLEU is None if no reference has four words, for even perfect outputs would then score 0.
    """
    import sacrebleu

    asked = data.bleu_tokenizer
    tokenize = bleu_tokenizer_for(references) if asked == "auto" else asked
    # Without `force`, it warns of text that is tokenised already.
    bleu = sacrebleu.BLEU(tokenize=tokenize, force=tokenize == "none")
    scores: Metrics = {}
    for name, metric in (("bleu", bleu), ("chrf", sacrebleu.CHRF())):
        scores[name] = metric.corpus_score(outputs, [references]).score
        scores[f"{name}_signature"] = str(metric.get_signature())
    if not (scores["bleu"] or bleu.corpus_score(references, [references]).score):
        scores["bleu"] = None
    pairs = zip(outputs, references, strict=True)
    return scores | {"exact_match": sum(a.strip() == b.strip() for a, b in pairs) / len(outputs)}
