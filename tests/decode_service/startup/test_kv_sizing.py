import pytest

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import CapacityConfig
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.startup.kv_sizing import allocate_kv_pool
from guiderail_shared.runtime.errors import StartupError
from tests.support.families import save_case
from tests.support.models import TOKENS, runner_of


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return runner_of(Checkpoint.find(str(save_case(tmp_path_factory.mktemp("model"), "qwen3_5_text"))), TOKENS, 1)


@pytest.mark.parametrize(("size", "sequences"), [(200_000, None), (1 << 21, None), (1 << 21, 12), (1 << 27, None)])
def test_states_and_keys_together_fill_the_bytes_that_were_asked_for(size, sequences, runner):
    limits = CapacityConfig(max_num_seqs=sequences, kv_cache_memory_bytes=size)
    capacity, pool = allocate_kv_pool(runner, TensorParallelGroup(), limits, 512), runner.model.pool
    tensors = [tensor for layer in pool.layers for tensor in (layer.keys, layer.values)]
    tensors += [tensor for layer in pool.states.layers for tensor in (layer.tails, layer.rings, layer.matrices)]
    assert size - pool.bytes_per_slot < sum(tensor.nbytes for tensor in tensors) <= size
    assert capacity.saved_states >= 2 and sequences in (None, capacity.max_num_seqs)


def test_more_sequences_than_there_is_room_for_are_refused(runner):
    with pytest.raises(StartupError, match="or lower --max-num-seqs"):
        allocate_kv_pool(runner, TensorParallelGroup(), CapacityConfig(None, 64, None, 1 << 21), 512)
