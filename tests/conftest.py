import os
import random

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, and transformers may import Triton.

from transformers import AutoTokenizer

from guiderail_shared import Vocabulary
from tests.support.models import SMALL_MODEL, save_tiny_model


@pytest.fixture(scope="session", autouse=True)
def children_have_no_gpu():
    """Keep a GPU for the tests' own process. A server that saw it would take most of its memory, and use 16 bits.

    This cannot be done on import, since the workers of pytest-xdist are children too.
    """
    if torch.cuda.is_available():
        torch.cuda.init()  # The variable is read once, by this and the next.
        torch.cuda.device_count()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL_MODEL)


@pytest.fixture(scope="session")
def vocabulary(tokenizer):
    return Vocabulary.from_tokenizer(tokenizer)


@pytest.fixture(scope="session")
def awkward(vocabulary):
    """Small enough to try token by token: every byte, real tokens, and made-up ones that span much of a document."""
    real = [text for text in vocabulary.tokens if len(text) > 1]
    structural = [text for text in real if set(text) & set(b'{}[]":,\\')]
    spanning = [b'"a":1,"a"', b'"a":1,"b"', b'a": 1, "a"', b'{"a"', b',"b"', b'""', b"]]}", b"1,2", b"null}", b"\\u00"]
    singles = [bytes([byte]) for byte in range(256)]
    return Vocabulary([b"", *singles, *spanning, *structural, *random.Random(0).sample(real, 300)], [0])


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
