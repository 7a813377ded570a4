"""Translation: an encoder-decoder predicts each token of a target, given the source."""

import dataclasses
from collections.abc import Iterator, Sequence

from tformer.config.experiment import Experiment
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.config.sections import DataConfig
from tformer.data.batches import Encoded, translation
from tformer.data.corpus import Corpus
from tformer.data.lengths import Lengths
from tformer.data.packing.pairs import PackedPairs, pack_pairs
from tformer.data.readers.columns import Example
from tformer.data.scripts import bleu_tokenizer_for
from tformer.data.tokenizer import Tokenizer
from tformer.errors import ConfigError, InputError
from tformer.inference.bundle import ModelBundle
from tformer.inference.continuous_batching import Line
from tformer.inference.predicting import joined, predict_texts
from tformer.inference.texts import check_length, encode_examples
from tformer.inference.translating import output_limit, search_lines, translate_lines
from tformer.tasks.metrics import Metrics, bits_per_byte, log_samples, mean_loss
from tformer.tasks.objective import Objective, Packed, PageIds

_LONGEST_ROW = 4096  # Packing keeps a table of every source length by every target length.
_MOST_SCORED_TOKENS = 2048


class Translation(Objective):
    """Translation. A batch also has `source` and `source_segment_ids`, which the encoder reads."""

    spec = OBJECTIVE_SPECS["translation"]
    method = "translate"
    pipeline_tag, auto_class = "translation", "AutoModelForSeq2SeqLM"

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
        model: ModelBundle,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The loss on all pairs, and BLEU and chrF: on all if `final`, and else on a sample."""
        most, encoded = _most_tokens(model), encode_examples(model, examples)
        kept = [index for index, pair in enumerate(encoded) if max(map(len, pair)) < most]
        if not kept:
            raise InputError(f"every pair to evaluate has more than {most} tokens")
        pairs = [self.scoring_examples(model, *encoded[index], end=True) for index in kept]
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

    def scoring_examples(
        self, model: ModelBundle, source: list[int], text: list[int], end: bool
    ) -> Iterator[Encoded]:
        """A pair is scored whole, and always with its end token."""
        yield translation(source, text, model.tokenizer)

    def check_scorable(
        self, model: ModelBundle, source: list[int], text: list[int], end: bool, number: int
    ) -> None:
        """Refuses a pair with a side that the model cannot read at once."""
        if (length := max(len(source), len(text)) + 1) > (most := _most_tokens(model)):
            raise InputError(f"line {number} has {length} tokens; at most {most} can be scored")

    def input_ids(self, model: ModelBundle, text: str) -> list[int]:
        """The text as a source, after the model's prefix."""
        return model.tokenizer.as_source(model.tokenizer.encode(model.prefix + model.as_read(text)))

    def page_limit(self, model: ModelBundle, most: int) -> int:
        """Only a table of positions limits an encoder-decoder, whose `context` does not apply."""
        return model.within_positions(most)

    def page_ids(
        self, model: ModelBundle, ids: list[int], target: str | None, limit: int
    ) -> PageIds:
        """The decoder reads `target`, or else the model's own translation, up to `limit` tokens."""
        tokenizer = model.tokenizer
        if target is not None:
            check_length(target, "--target")
            written = tokenizer.of_targets.encode(model.as_read(target))
            return PageIds({"encoder": ids, "decoder": [*tokenizer.roles.start, *written]})
        line = Line(0, ids, min(limit - 1, output_limit(model, len(ids))))
        [[(written, ended, _), *_]] = search_lines(model, [line])
        stacks = {"encoder": ids, "decoder": [tokenizer.start_id, *written]}
        return PageIds(stacks, output=tokenizer.decode(written), cut=not ended)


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


def _most_tokens(model: ModelBundle) -> int:
    """The longest side of a pair, with its end token, that the model can score."""
    roles = model.tokenizer.roles
    opening = max(len(roles.before_source), len(roles.start) - 1)
    return model.within_positions(_MOST_SCORED_TOKENS) - opening
