"""The cache of segments, against the tokenizer on whole texts."""

from random import Random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from benchmarks import tickets
from decode_service.frontend.prompts.segment_cache import SegmentCache

WORDS = ["a", "b", "ab", " ", "  ", "\n", "<", ">", "[", "]", "s", "é", "/"]
ADDED = [
    "<s>",
    "</s>",
    "[INST]",
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<word>", single_word=True, normalized=False),
    AddedToken("<normal>", normalized=True),
    AddedToken("ab", single_word=True, normalized=False),
    *("<inner>", "a<inner>", "<over>", "b<ov", "<short>"),
    AddedToken("<short>a", lstrip=True, normalized=False),
]
PIECES = [*WORDS, *map(str, ADDED), "<s>", "</s>", "<unknown>"]
KINDS = {
    "bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "space first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "space always": (normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="always")),
    "legacy": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "stripped": (normalizers.Strip(), pre_tokenizers.ByteLevel(add_prefix_space=False)),
}


class Watched:
    """A tokenizer that notes the texts which it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.texts = tokenizer, []

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.texts += texts
        return self._tokenizer.encode_batch_fast(texts, **options)


def texts(count):
    random = Random(0)
    return ["".join(random.choices(PIECES, k=random.randrange(12))) for _ in range(count)]


def trained(kind, template):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = KINDS[kind]
    tokenizer.train_from_iterator(texts(200), trainers.BpeTrainer(vocab_size=120, show_progress=False))
    tokenizer.add_tokens([one if isinstance(one, AddedToken) else AddedToken(one, special=True) for one in ADDED])
    marks = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single=template, special_tokens=marks)
    return tokenizer


@pytest.mark.parametrize("template", ["$A", "<s> $A </s>", "$A <s> $A"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("splits_special_tokens", [False, True])
def test_a_text_gets_the_tokens_that_it_gets_whole(kind, template, splits_special_tokens):
    tokenizer = trained(kind, template)
    tokenizer.encode_special_tokens = splits_special_tokens
    cache = SegmentCache(tokenizer)
    for number, text in enumerate(texts(600)):
        adds = bool(number % 2)
        assert cache.encode(text, adds, "") == tokenizer.encode(text, add_special_tokens=adds).ids, text


def prompt_of(tokenizer, number):
    return tokenizer.apply_chat_template(tickets.case(number).messages, tokenize=False, add_generation_prompt=True)


def tokenized_anew(cache, watched, text, salt):
    watched.texts.clear()
    assert cache.encode(text, False, salt) == watched.encode(text, add_special_tokens=False).ids
    return "".join(watched.texts)


def with_one_ending(prompt):
    """A prompt less the one segment that it repeats."""
    before, ending, after = prompt.partition("<|im_end|>\n")
    return before + ending + after.replace(ending, "")


def test_what_prompts_share_is_tokenized_once_for_each_salt(tokenizer):
    cache = SegmentCache(watched := Watched(tokenizer.backend_tokenizer))
    first, second = prompt_of(tokenizer, 0), prompt_of(tokenizer, 1)
    assert tokenized_anew(cache, watched, first, "a") == with_one_ending(first)
    assert tokenized_anew(cache, watched, second, "a") == f"<|im_start|>user\n{tickets.ticket(1).text}"
    assert tokenized_anew(cache, watched, second, "b") == with_one_ending(second)


def test_old_segments_are_dropped_and_a_long_one_is_never_kept(tokenizer):
    cache = SegmentCache(watched := Watched(tokenizer.backend_tokenizer), cache_bytes=50_000)
    long = "word " * 1_000
    for text in ("old", "used", *(one for number in range(200) for one in (str(number), "used")), long):
        tokenized_anew(cache, watched, text, "")
    assert [tokenized_anew(cache, watched, text, "") for text in ("used", "old", long)] == ["", "old", long]
