import pytest

from tests.support.cards import CARDS, most_shared_bytes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("card", "model", "dtype"),
    [
        ("T4", "gemma", "float32"),
        ("T4", "gemma", "float16"),
        ("T4", "llama", "float16"),
        ("A10", "gemma", "bfloat16"),
        ("A10", "gemma", "float32"),
        ("L4", "llama", "bfloat16"),
        ("L4", "gemma4", "bfloat16"),
    ],
)
def test_the_kernels_fit_in_the_shared_memory_of_a_small_card(card, model, dtype):
    assert most_shared_bytes(card, model, dtype) <= CARDS[card].shared_bytes
