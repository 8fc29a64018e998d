import socket
import sys

import pytest

from guiderail_shared.http.serving import bind_port


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the option")
def test_a_client_that_reads_nothing_loses_its_connection():
    with bind_port("127.0.0.1", 0, unread_seconds=1) as listener:
        listener.listen()
        client = socket.create_connection(listener.getsockname())
        with client, listener.accept()[0] as served, pytest.raises(TimeoutError):
            served.sendall(bytes(64 << 20))
