"""Send records over a Unix socket, one on each line, with file descriptors if needed."""

import array
import os
import socket
from typing import Any, List, Sequence

from slowbook.records import codec


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.received_descriptors: List[int] = []
        self._buffer = bytearray()

    @classmethod
    def over(cls, descriptor: int) -> "Channel":
        """Make a channel from an inherited socket's descriptor."""
        os.set_inheritable(descriptor, False)
        return cls(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, fileno=descriptor))

    def send(self, message: Any, descriptors: Sequence[int] = ()) -> None:
        """Send a record, with any file descriptors."""
        data = codec.encode(message).encode() + b"\n"
        if descriptors:
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))
            data = data[self.connection.sendmsg([data], [rights]) :]
        if data:
            self.connection.sendall(data)

    def fill(self) -> bool:
        """Wait for data on the socket, and buffer it. Return False if the peer has disconnected."""
        try:
            data, attached, _, _ = self.connection.recvmsg(1 << 16, socket.CMSG_SPACE(16))
        except ConnectionError:
            return False
        for _, _, packed in attached:
            self.received_descriptors.extend(array.array("i", packed))
        self._buffer += data
        return bool(data)

    def pop(self) -> Any:
        """Remove and return the next complete message in the buffer, or None if there is none."""
        end = self._buffer.find(b"\n")
        if end < 0:
            return None
        line = self._buffer[:end].decode()
        del self._buffer[: end + 1]
        return codec.decode(line)

    def receive(self) -> Any:
        """Wait for a message. None means the peer is gone."""
        message = self.pop()
        while message is None and self.fill():
            message = self.pop()
        return message
