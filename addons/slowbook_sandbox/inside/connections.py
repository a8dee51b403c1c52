"""Let Python's HTTP clients read from the network, and the job's processes reach one another.

The Linux kernel pauses every connection that is not made through this module. On an external
connection, each write is checked, before any encryption, to be part of a read-only HTTP request.
"""

import contextlib
import errno
import os
import re
import select
import socket
import struct
import threading
import weakref
from typing import Any, Callable, Dict, Tuple

from slowbook.records.messages import BlockedSend
from slowbook.worker import packages, patching, stacks
from slowbook.worker.process import scratch
from slowbook_sandbox.inside import client, reads, seccomp
from slowbook_sandbox.inside.messages import EXTERNAL, OWN, REFUSED, AddressQuery, LookUp

VARIABLE = "SLOWBOOK_CONNECTIONS"  # tells child Python processes how connections are handled
HELD, KERNEL_REFUSES, PYTHON_ALONE = "held", "refused", "python"
# Loops that write through Python's sockets. uvloop does not, so its writes could not be checked.
_EVENT_LOOPS = ("asyncio.selector_events", "tornado.iostream", "trio._socket")

_how = [os.environ.get(VARIABLE, "")]
_names: Dict[str, str] = {}  # host names, by IP address
_external: Dict[int, Tuple[str, reads.Stream]] = {}  # by a socket's inode, which its copies share
_before_encryption: Any = weakref.WeakKeyDictionary()


def how() -> str:
    """Return what the sandbox does with connections that bypass Python's socket module.

    That is `HELD` (paused for the supervisor), `KERNEL_REFUSES` or `PYTHON_ALONE` (not checked). It
    is an empty string if the network is allowed.
    """
    return _how[0]


def note(arrangement: str) -> None:
    """Record what the sandbox does with connections that bypass Python's socket module.

    Child processes inherit the record. Nothing is recorded if the network is allowed.
    """
    if how():
        os.environ[VARIABLE] = _how[0] = arrangement


def install(arrangement: str) -> None:
    """Wrap Python's socket and TLS functions, so that the job can only read from the network.

    `arrangement` says what the sandbox does with connections that bypass those functions.
    """
    os.environ[VARIABLE] = _how[0] = arrangement
    os.environ["HF_HUB_DISABLE_XET"] = "1"  # Hugging Face's native downloaders
    os.environ.pop("HF_HUB_ENABLE_HF_TRANSFER", None)
    wrappers: Dict[str, Any] = {
        "socket:getaddrinfo": _looking_up,
        "socket:socket.connect": _connecting,
        "socket:socket.connect_ex": _connecting_quietly,
        "socket:socket.send": _writing,
        "socket:socket.sendall": _writing,
        "socket:socket.sendto": _sending_to,
        "socket:socket.sendmsg": _sending_message,
        "socket:socket.sendfile": _sending_file,
        "ssl:SSLSocket.send": _encrypting,
        "ssl:SSLSocket.write": _encrypting,
        "ssl:SSLObject.write": _encrypting,
        "OpenSSL.SSL:Connection.send": _encrypting,
        "OpenSSL.SSL:Connection.write": _encrypting,
        "OpenSSL.SSL:Connection.sendall": _encrypting,
        "ssl:SSLContext.set_alpn_protocols": _without_http_2,
    }
    for name, wrapper in wrappers.items():
        patching.wrap(name, wrapper)


def _connecting(connect: Any, sock: socket.socket, address: Any) -> None:
    """Wrap `socket.connect`, to refuse external stream connections except an HTTP client's.

    An external socket that is allowed is recorded, so that writes to it can be checked.
    """
    if sock.family not in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        return connect(sock, address)
    exact, shown = _resolved(sock, address)
    if _whose(sock, exact) == EXTERNAL:
        # Connecting for datagrams sends nothing. It is how a script learns its own address.
        if sock.type & socket.SOCK_STREAM and not _is_for_http(sock):
            client.ask(BlockedSend("a connection", shown, client.line(), stops=False))
            raise OSError(errno.ENETUNREACH, REFUSED)
        _external[os.fstat(sock.fileno()).st_ino] = shown, reads.Stream()
    if how() == PYTHON_ALONE:
        return connect(sock, exact)
    _connect_past_the_kernel(sock, exact)


def _connecting_quietly(connect_ex: Any, sock: socket.socket, address: Any) -> int:
    """Replace `socket.connect_ex`: connect with the sandbox's checks, and return 0 or an errno."""
    try:
        sock.connect(address)
    except socket.gaierror:
        raise
    except OSError as error:
        return error.errno or errno.EAGAIN
    return 0


def _resolved(sock: socket.socket, address: Any) -> Tuple[Any, str]:
    """Return a socket address twice: resolved to an IP address, and as text for messages.

    For a Unix socket, both are its path.
    """
    if sock.family == socket.AF_UNIX:
        return os.fsdecode(address), os.fsdecode(address).replace("\0", "@")
    host, port = address[:2]
    exact = socket.getaddrinfo(host or None, port, sock.family, socket.SOCK_STREAM)[0][4]
    return exact, "{}:{}".format(_names.get(host, host), port)


def _whose(sock: socket.socket, address: Any) -> str:
    """Return `OWN` if one of the job's processes listens at an address, or else `EXTERNAL`."""
    # Do not ask the supervisor: a DataLoader connects here for every tensor, and so does asking.
    if sock.family == socket.AF_UNIX and _is_in_our_folder(address):
        return OWN
    is_stream = bool(sock.type & socket.SOCK_STREAM)
    return client.ask(AddressQuery(os.getpid(), address, is_stream))


def _is_in_our_folder(path: str) -> bool:
    """Say whether a Unix socket's path is in one of slowbook's per-launch temporary folders."""
    folder = os.path.dirname(path)
    folder = os.readlink(folder) if folder.startswith("/proc/self/fd/") else folder
    return os.path.dirname(folder) == scratch.command_folder()


def _is_for_http(sock: socket.socket) -> bool:
    """Say whether an HTTP client or a known event loop is making this connection."""
    callers = [name for name in stacks.modules() if name.split(".")[0] not in packages.FOLDERS]
    if sock.gettimeout() == 0:
        return any(name in _EVENT_LOOPS for name in callers[:2])
    return any(re.search("http|urllib", name) for name in callers)


def _connect_past_the_kernel(sock: socket.socket, address: Any) -> None:
    """Connect with a system call that the seccomp filter lets through."""
    packed = struct.pack("H", sock.family)
    if sock.family == socket.AF_UNIX:
        packed += os.fsencode(address)
    else:
        host = socket.inet_pton(sock.family, address[0].partition("%")[0])
        packed += struct.pack("!H", address[1])
        if sock.family == socket.AF_INET:
            packed += host + bytes(8)
        else:
            packed += bytes(4) + host + struct.pack("I", address[3])
    timeout = sock.gettimeout()
    while True:
        try:
            return seccomp.connect_checked(sock.fileno(), packed)
        except InterruptedError:
            continue
        except BlockingIOError as error:
            if not timeout or error.errno != errno.EINPROGRESS:
                raise
            break
    waiting = select.poll()
    waiting.register(sock, select.POLLOUT)
    if not waiting.poll(1000 * timeout):
        raise socket.timeout("timed out")
    number = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if number:
        raise OSError(number, os.strerror(number))


def _writing(write: Any, sock: socket.socket, data: Any, *rest: Any) -> Any:
    """Wrap `socket.send` and `sendall`, to allow only read-only HTTP on an external connection.

    Any other data for an external address stops the job.
    """
    inode = _inode_if_external(sock)
    if not inode:
        return write(sock, data, *rest)
    address, stream = _external[inode]
    if not sock.type & socket.SOCK_STREAM:
        _stop("a datagram", address)
    count, stream = _checked(address, stream, data, lambda: write(sock, data, *rest))
    _external[inode] = address, stream
    return count


def _encrypting(write: Any, channel: Any, data: Any, *rest: Any, **options: Any) -> Any:
    """Wrap a TLS write, to allow only read-only HTTP on an external connection.

    The data is checked before it is encrypted. Any other data stops the job.
    """
    if hasattr(channel, "fileno"):
        inode = _inode_if_external(channel)
        address = _external[inode][0] if inode else ""
    else:  # it encrypts in memory, as under asyncio, so its socket is not known
        may_be_external = _external and not channel.server_side
        address = channel.server_hostname or "a server" if may_be_external else ""
    if not address:
        return write(channel, data, *rest, **options)
    stream = _before_encryption.get(channel, reads.Stream())
    count, _before_encryption[channel] = _checked(
        address, stream, data, lambda: write(channel, data, *rest, **options)
    )
    return count


def _checked(address: str, stream: reads.Stream, data: Any, write: Callable[[], Any]) -> Any:
    """Call `write` if `data` is part of a read-only HTTP request, and otherwise stop the job.

    Return the write's result, and the new state of `stream`, the connection's HTTP parser.
    """
    data = bytes(data)
    try:
        stream.after(data)
    except reads.NotARead as error:
        _stop(str(error), address)
    count = write()
    return count, stream.after(data[:count])


def _sending_to(send: Any, sock: socket.socket, data: Any, *rest: Any) -> int:
    """Wrap `socket.sendto`, to stop the job if the destination is not one of its own processes."""
    *flags, address = rest
    _require_own(sock, address)
    return send(sock, data, sum(flags) | seccomp.CHECKED_FLAG, address)


def _sending_message(
    send: Any, sock: socket.socket, buffers: Any, extra: Any = (), flags: int = 0, to: Any = None
) -> int:
    """Wrap `socket.sendmsg`, to stop the job if it sends anything external but read-only HTTP."""
    if to is not None:
        _require_own(sock, to)
    elif _inode_if_external(sock):
        return sock.send(b"".join(buffers), flags)
    return send(sock, buffers, extra, flags | seccomp.CHECKED_FLAG, to)


def _sending_file(send: Any, sock: socket.socket, *arguments: Any, **options: Any) -> int:
    """Wrap `socket.sendfile`, to stop the job if the socket is connected to an external address."""
    inode = _inode_if_external(sock)
    if inode:
        _stop("a file", _external[inode][0])
    return send(sock, *arguments, **options)


def _require_own(sock: socket.socket, address: Any) -> None:
    """Stop the job unless one of its own processes listens at `address`. Netlink is allowed too."""
    if sock.family in (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6):
        exact, shown = _resolved(sock, address)
        if _whose(sock, exact) == EXTERNAL:
            _stop("a datagram", shown)
    elif sock.family != socket.AF_NETLINK:
        _stop("a packet", str(address))


def _inode_if_external(sock: Any) -> int:
    """Return a socket's inode if it is an external connection, and otherwise 0."""
    inode = os.fstat(sock.fileno()).st_ino if _external and sock.fileno() >= 0 else 0
    return inode if inode in _external else 0


def _stop(what: str, address: str) -> None:
    """Tell slowbook that the job tried to send data to `address`, and block this thread for ever.

    Raising an exception instead would run the script's clean-up code.
    """
    client.ask(BlockedSend(what, address, client.line()))
    threading.Event().wait()


def _without_http_2(choose: Any, context: Any, protocols: Any) -> None:
    """Set a TLS context's protocols without HTTP/2, whose requests cannot be checked."""
    choose(context, [name for name in protocols if name != "h2"] or protocols)


def _looking_up(look_up: Any, host: Any, *rest: Any, **options: Any) -> Any:
    """Wrap `socket.getaddrinfo`, to remember each IP address's host name for error messages.

    If the sandbox keeps this process from reaching a name server, slowbook's process resolves the
    name instead.
    """
    try:
        addresses = look_up(host, *rest, **options)
    except socket.gaierror:
        addresses = []
        # Where the kernel refuses all connections, the C library cannot reach a name server.
        if how() == KERNEL_REFUSES:
            for number in client.ask(LookUp(os.fsdecode(host or ""))):
                with contextlib.suppress(socket.gaierror):  # it may be of the other family
                    addresses += look_up(number, *rest, **options)
        if not addresses:
            raise
    numbers = (info[4][0] for info in addresses)
    _names.update({number: os.fsdecode(host) for number in numbers if host and number != host})
    return addresses
