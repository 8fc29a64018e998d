import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from shared import Vocabulary
from tests.support.models import END, TURN, byte_tokenizer

TEXT = 'a "café"\n\t猫🍋 \\ ÿ\u00ad'


def test_byte_level_tokens_join_to_the_text(tokenizer, vocabulary):
    assert b"".join(vocabulary.tokens[token] for token in tokenizer.encode(TEXT)) == TEXT.encode()


def test_every_byte_has_its_token():
    assert sorted(Vocabulary.from_tokenizer(byte_tokenizer()).tokens[:256]) == [bytes([byte]) for byte in range(256)]


def test_sentencepiece_tokens_join_to_the_text():
    pieces = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "\u2581", "a", "\u2581a"]
    backend = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("\u2581", "a")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    assert b"".join(vocabulary.tokens[token] for token in tokenizer.encode(TEXT)) == f" {TEXT}".encode()


def test_added_tokens_have_text_unless_they_are_special():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<think>", special=False)])
    vocabulary = Vocabulary.from_tokenizer(tokenizer, stop_tokens=[TURN])
    assert vocabulary.tokens[END:] == (b"", b"", b"<think>")
    assert vocabulary.stop_tokens == {END, TURN}
    assert Vocabulary.from_bytes(vocabulary.to_bytes()).fingerprint == vocabulary.fingerprint
    assert Vocabulary.from_tokenizer(tokenizer).fingerprint != vocabulary.fingerprint


def test_a_tokenizer_whose_bytes_are_unknown_is_refused():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    backend.decoder = decoders.WordPiece()
    with pytest.raises(ValueError, match="neither"):
        Vocabulary.from_tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="[UNK]"))
