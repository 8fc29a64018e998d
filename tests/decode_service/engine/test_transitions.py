import numpy as np

from decode_service.engine.arrays import record_type
from decode_service.engine.structured import transitions
from decode_service.engine.structured.transitions import Node


def test_a_packed_node_is_the_record_that_kernels_read():
    node = Node(1, True, False, True, 2, -3, 4, 5, 6, 7, False, True, 8, -(1 << 62), 1 << 62)
    assert np.frombuffer(transitions._NODE.pack(*node) * 2, record_type(Node)).tolist() == [node, node]
