import json
import unicodedata

import pytest
import tokenizers
from hypothesis import example, given
from hypothesis import strategies as st

import tformer
from tests.interop.samples import sample
from tformer import InputError, ModelConfig, Tokenizer, TokenizerConfig
from tformer.config.objectives import objective_spec
from tformer.data.cache import fingerprint
from tformer.data.corpus import Corpus
from tformer.data.vocabulary import tokenizer_for

KINDS = {
    "translator": ("bpe", {}),
    "language": ("bpe", {"encoder_layers": 0}),
    "gaps": ("bpe", {"decoder_layers": 0}),
    "characters": ("characters", {"decoder_layers": 0}),
}


def learn(texts, model=None, **fields):
    corpus = Corpus("texts", fingerprint(texts), lambda: zip(texts))
    return tokenizer_for(
        corpus, TokenizerConfig(**fields), objective_spec(ModelConfig(**model or {}))
    )


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request):
    kind, model = KINDS[request.param]
    return learn(["the cat </s> één", "de kat <pad> [MASK]"] * 20, model, kind=kind, vocab_size=290)


@given(st.text())
@example("a </s> b <pad><s> [MASK] <0x41>")
@example("  tabs\t and  x² 🦄 ")
@example(" ")
def test_any_text_comes_back_exactly_and_is_never_special(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id, tokenizer.mask_id} & {*ids}


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")), st.integers(0, 9))
@example("🦄🦄 é🦄 the cat", 2)
@example("0𐀀00", 3)
@example("é🦄日本語🦄", 1)
def test_a_stream_gives_whole_characters_and_goes_on_where_the_prompt_ended(tokenizer, text, cut):
    ids = tokenizer.encode(text)
    prompt = ids[: len(tokenizer.encode(text[:cut]))]
    if prompt == tokenizer.encode(text[:cut]):
        assert "".join(tokenizer.decode_stream(ids[len(prompt) :], prompt)) == text[cut:]


WORDS = {
    "Arabic": "كَتَبَ مَدْرَسَة كتاب",
    "Bengali": "আমি বাংলা কিন্তু",
    "Burmese": "မြန်မာ ကျေးဇူး",
    "Chinese": "我们 学生",
    "Ethiopic": "ሰላም አማርኛ",
    "Greek": "καλημέρα είναι",
    "Hebrew": "שָׁלוֹם סֵפֶר",
    "Hindi": "है में की और नहीं लिए किया हिन्दी",
    "Japanese": "ありがとう コーヒー 食べる",
    "Khmer": "ខ្មែរ សួស្តី",
    "Korean": "안녕하세요 학교",
    "Persian": "می\u200cخواهم کتاب\u200cها",
    "Russian": "что было может",
    "Sinhala": "ශ්\u200dරී ලංකාව",
    "Tamil": "தமிழ் வணக்கம் இல்லை",
    "Telugu": "తెలుగు నమస్కారం",
    "Thai": "ที่ เป็น สวัสดี",
    "Vietnamese, decomposed": unicodedata.normalize("NFD", "tiếng Việt người"),
}


@pytest.mark.parametrize("script", WORDS)
def test_a_frequent_word_is_one_token_in_every_script(script):
    tokenizer, words = learn([WORDS[script]] * 5, vocab_size=1000), WORDS[script].split()
    assert tokenizer.pieces(tokenizer.encode(WORDS[script])) == [f" {word}" for word in words]


@pytest.mark.parametrize("unit", ["A", "1", "=", " "])
def test_an_endless_word_is_learned_in_short_pieces(unit):
    tokenizer = learn([unit * 2000], {"encoder_layers": 0}, vocab_size=300)
    assert max(map(len, tokenizer.pieces(tokenizer.encode(unit * 2000)))) <= 65


@pytest.mark.parametrize("cut", range(1, 9))
def test_a_broken_character_leaves_its_neighbours_whole(cut):
    tokenizer, text = learn(["cat "], kind="characters"), "cat 東京都"
    ids, expected = tokenizer.encode(text)[:-cut], text.encode()[:-cut].decode(errors="replace")
    assert tokenizer.decode(ids) == "".join(tokenizer.decode_stream(ids)) == expected


def test_an_id_outside_the_vocabulary_is_refused(tokenizer):
    with pytest.raises(InputError, match="id 999"):
        tokenizer.decode([5, 999])


def test_a_small_corpus_gives_a_smaller_vocabulary_and_a_warning(caplog):
    assert learn(["ab"] * 20, vocab_size=32000).vocab_size == 259 + 2
    assert "only 261 of tokenizer.vocab_size=32000" in caplog.text


def test_a_seen_character_is_one_token_and_the_rarest_give_way(caplog):
    tokenizer = learn(["日日本本語"], kind="characters", vocab_size=261)
    assert [len(tokenizer.encode(letter)) for letter in "日本語a"] == [1, 1, 3, 1]
    assert "WARNING" not in caplog.text


def test_the_vocabulary_comes_from_the_start_of_a_large_corpus():
    tokenizer = learn(["日本"] * 5 + ["語"], kind="characters", max_characters=10)
    assert tokenizer.vocab_size == 259 + 2


def word_pieces(path, *special):
    words = [*special, "[UNK]", "a", "cat", "##s"]
    model = tokenizers.models.WordPiece({word: index for index, word in enumerate(words)})
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.decoder = tokenizers.decoders.WordPiece()
    backend.enable_truncation(2)
    backend.enable_padding(length=9)
    backend.save(str(path))
    return path


def test_a_users_tokenizer_keeps_its_special_tokens_and_loses_its_padding(tmp_path):
    tokenizer = Tokenizer(word_pieces(tmp_path / "t", "[PAD]", "[CLS]", "[SEP]", "[MASK]"))
    assert (tokenizer.pad_id, tokenizer.start_id, tokenizer.end_id) == (0, 1, 2)
    assert (tokenizer.mask_id, tokenizer.vocab_size) == (3, 8)
    assert tokenizer.pieces(tokenizer.encode("a cats")) == [" a", " cat", "s"]


def test_a_users_tokenizer_gains_the_special_tokens_that_it_lacks(tmp_path):
    tokenizer = Tokenizer(word_pieces(tmp_path / "t"), mask=True)
    (tmp_path / "saved").write_text(tokenizer.to_json())
    for each in (tokenizer, Tokenizer(tmp_path / "saved")):
        assert (each.start_id, each.end_id, each.mask_id, each.vocab_size) == (4, 5, 6, 7)
        assert each.encode("a cats </s>")[:4] == [1, 2, 3, 0]


def own_bpe(path, **settings):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(**settings))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(show_progress=False)
    backend.train_from_iterator(["Great cafe, de kat the cat"] * 9, trainer)
    backend.save(str(path))
    return path


def test_a_users_bpe_loses_its_dropout(tmp_path):
    tokenizer = Tokenizer(own_bpe(tmp_path / "t", dropout=0.9))
    assert len(tokenizer.encode("the cat " * 20 + "the")) == 41
    assert json.loads(tokenizer.to_json())["model"]["dropout"] is None


def test_a_character_that_a_users_bpe_would_drop_is_refused_with_its_line(tmp_path):
    tokenizer = Tokenizer(own_bpe(tmp_path / "t"))
    with pytest.raises(InputError, match="line 2 has 'ö'.*'Größe'"):
        tokenizer.encode_batch(["the cat", "de Größe 東京 café"])
    assert len(tokenizer.encode("the cat")) == 2 and "no such" not in tokenizer.to_json()


@pytest.mark.parametrize("experiment", ["translation", "language_model"])
@pytest.mark.parametrize("split", ["train", "valid"])
def test_training_names_the_line_with_such_a_character(cli, tmp_path, experiment, split):
    backend = tokenizers.Tokenizer.from_file(str(own_bpe(tmp_path / "t")))
    backend.add_tokens(["\n", "\t"])
    backend.save(str(tmp_path / "t"))
    for name, text in ("train", "the cat\tde kat\n" * 6), ("valid", "cafe\tcafe\n" * 6):
        (tmp_path / name).write_text(text + "cat\tcafé\n" * (name == split))
    flags = f"--data.dir={tmp_path} --data.train=train --data.valid=valid --workdir={tmp_path}/run"
    result = cli(f"--experiment={experiment}", f"--tokenizer.file={tmp_path}/t", *flags.split())
    assert f"{split}, line 7 has 'é'" in result.err and not (tmp_path / "run").exists()


def test_an_export_refuses_that_character_too(tmp_path):
    tokenizer = Tokenizer(own_bpe(tmp_path / "t"))
    tformer.export(sample("gpt2", tokenizer), tmp_path / "hf")
    with pytest.raises(InputError, match="has 'ö'"):
        tformer.load(tmp_path / "hf").generate(["Größe"])


def test_a_stream_keeps_spaces_that_belong_to_the_token_before(tmp_path):
    own = tokenizers.implementations.CharBPETokenizer()
    own.train_from_iterator(["we are poor citizens"] * 3, show_progress=False)
    own.save(str(tmp_path / "own.json"))
    tokenizer = Tokenizer(tmp_path / "own.json")
    prompt, rest = tokenizer.encode_batch(["we", "are poor"])
    assert "".join(tokenizer.decode_stream(rest, prompt)) == " are poor"


def test_of_a_huge_text_only_a_start_is_encoded_that_is_too_long_already(letters):
    short, huge = letters.encode_starts(["a cat", "a cat " * 10**6], 100)
    assert short == letters.encode("a cat") and 100 < len(huge) < 10**5
