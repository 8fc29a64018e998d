"""The ZeroMQ link between a compiler and its decoders: its messages and its sockets."""
