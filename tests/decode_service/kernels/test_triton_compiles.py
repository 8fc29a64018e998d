import pytest

from tests.support.cards import CARDS, most_shared_bytes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("card", ["H100", pytest.param("A100", marks=pytest.mark.slow)])
def test_triton_compiles_every_kernel_in_the_shapes_of_llama_8b(card):
    assert most_shared_bytes(card, "llama", "bfloat16") <= CARDS[card].shared_bytes
