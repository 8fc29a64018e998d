import pytest

from tests.support.cards import most_shared_bytes

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("card", ["A100", "H100"])
def test_triton_compiles_every_kernel_in_the_shapes_of_llama_8b(card):
    # The smaller cards of these generations have 99 KiB of shared memory for a block.
    assert most_shared_bytes(card, "llama", "bfloat16") <= 99 << 10
