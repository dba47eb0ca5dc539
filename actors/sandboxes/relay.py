"""Runs inside a sandbox, on any Python 3: it carries the connections to one port over its standard streams.

A frame is a connection's number and a length, four bytes each, and then that many bytes. A length of 0 closes
the connection. Its first frame, for connection 0, says that it is listening.
"""

import os
import select
import socket
import struct
import sys

HEADER = struct.Struct("!II")
MAX_FRAME = 2**16


def _send(number: int, content: bytes) -> None:
    sys.stdout.buffer.write(HEADER.pack(number, len(content)) + content)
    sys.stdout.buffer.flush()


def _read(size: int) -> bytes:
    content = b""
    while len(content) < size:
        chunk = os.read(0, size - len(content))
        if not chunk:
            sys.exit()
        content += chunk
    return content


def main(port: int) -> None:
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1", port))
    listener.listen(512)
    _send(0, b"")
    connections: dict[int, socket.socket] = {}
    count = 0
    while True:
        waited: list[int | socket.socket] = [0, listener, *connections.values()]
        ready = select.select(waited, [], [])[0]
        if listener in ready:
            count += 1
            connections[count] = listener.accept()[0]
        for number, connection in list(connections.items()):
            if connection in ready:
                try:
                    content = connection.recv(MAX_FRAME)
                except OSError:
                    content = b""
                _send(number, content)
                if not content:
                    connections.pop(number).close()
        if 0 in ready:
            number, size = HEADER.unpack(_read(HEADER.size))
            content = _read(size)
            try:
                connections[number].sendall(content) if content else connections.pop(number).close()
            except (KeyError, OSError):  # Its client has hung up.
                continue


if __name__ == "__main__":
    main(int(sys.argv[1]))
