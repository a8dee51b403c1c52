"""Redirect Python's file functions to the shadow tree, in the job and its Python children."""

import builtins
import contextlib
import errno
import functools
import glob
import os
import pathlib
import socket
import sys
import tempfile
from stat import S_ISDIR, S_ISLNK, S_ISREG
from typing import Any, Callable, Dict, Optional

from slowbook.worker import patching
from slowbook.worker.process import sockets
from slowbook_sandbox.inside import kernel, natives
from slowbook_sandbox.inside.shadow_tree import TOO_LARGE, ShadowTree, mode_at, real

ALONE_VARIABLE = "SLOWBOOK_REDIRECT_ALONE"  # set if Landlock does not back up the redirection
LONGEST_SOCKET_PATH = 100
_READING = frozenset(("r", "rb", "rt"))
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_REMOVING = ("os.remove", "os.rename", "os.rmdir")
_CHANGING = ("open", "os.truncate", "os.chmod", "os.chown", "os.utime", "os.link")
_open = builtins.open
Finder = Callable[[str, bool], str]  # maps (path, follow a final symlink?) to the path to use


def install(shadow: ShadowTree) -> None:
    """Replace Python's file functions with ones that write to the sandbox's copies of files."""
    replacements = {
        getattr(real, name): functools.wraps(getattr(real, name))(replacement)
        for name, replacement in _os_functions(shadow).items()
    }
    for supported in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        supported.update([new for old, new in replacements.items() if old in supported])
    replacements[_open] = functools.wraps(_open)(_opening(shadow))
    _replace_everywhere(replacements)
    natives.redirect(shadow)
    patching.wrap("subprocess:Popen.__init__", functools.partial(_starting, shadow))
    if os.environ[ALONE_VARIABLE] and hasattr(sys, "addaudithook"):
        sys.addaudithook(functools.partial(_refuse_what_got_past, shadow))


def install_for_sockets(shadow: ShadowTree) -> None:
    """Wrap `socket.bind` and `connect`, to redirect Unix socket paths into the sandbox.

    Call this after `connections.install`, whose checks need the real paths.
    """
    for name in ("bind", "connect"):
        patching.wrap("socket:socket." + name, functools.partial(_with_socket, shadow, name))


def _os_functions(shadow: ShadowTree) -> Dict[str, Any]:
    """Return, by name, versions of the `os` file functions that redirect paths into the sandbox."""

    def added(path: str, follow: bool) -> str:
        """Return the path in the sandbox at which to create a new file, folder or link."""
        return shadow.to_add(path)

    def moved(path: str, follow: bool) -> str:
        """Return the path in the sandbox of a file or folder that is being removed or renamed."""
        return shadow.to_move(path)

    def described(path: str, follow: bool) -> str:
        """Return the path of the sandbox's copy of a file whose attributes are being changed."""
        os.stat(path, follow_symlinks=follow)  # which raises as the call itself would
        return shadow.to_change(path, follow)

    finders: Dict[str, Any] = {
        "stat lstat readlink statvfs getxattr listxattr listdir": [shadow.to_read],
        "mkdir mkfifo mknod": [added],
        "remove unlink rmdir": [moved],
        "rename replace": [moved, moved],
        "symlink": [None, added],
        "link": [lambda path, follow: described(path, False), added],
        "truncate chmod chown lchown utime setxattr removexattr": [described],
    }
    functions = {
        name: _redirected(name, *how) for names, how in finders.items() for name in names.split()
    }
    exists = _redirected("access", shadow.to_read)

    def access(*arguments: Any, **options: Any) -> bool:
        """Call `os.access` on the sandbox's version of a path. Return False on any OSError."""
        with contextlib.suppress(OSError):
            return exists(*arguments, **options)
        return False

    def open_descriptor(path: Any, flags: int, *rest: Any, **options: Any) -> int:
        """Call `os.open` with the path redirected, so that writes go to the sandbox's copy."""
        plain = not flags & (_WRITING | os.O_CREAT | os.O_NOFOLLOW)
        if plain and not options and not os.path.isdir(path):
            return functions["read"](path, flags, *rest)
        opening = _redirected("open", lambda path, follow: shadow.to_open(path, flags))
        return opening(path, flags, *rest, **options)

    def chdir(path: Any) -> None:
        """Replace `os.chdir`: change to the sandbox's copy of the folder."""
        # Inside the sandbox's copy of the folder, native code can use relative paths too.
        _redirected("chdir", lambda path, follow: shadow.own_folder(path))(_named(path))
        shadow.untouched.clear()

    def scandir(path: Any = ".") -> Any:
        """Replace `os.scandir`: list a folder as the job sees it, including the job's changes."""
        if shadow.is_untouched(os.fsdecode(_named(path))):
            return real.scandir(path)
        return _Entries(functools.partial(_DirEntry, path), functions["listdir"](path))

    functions["read"] = _redirected("open", shadow.to_read)
    return dict(
        {name: function for name, function in functions.items() if name != "read"},
        access=access,
        open=open_descriptor,
        chdir=chdir,
        fchdir=lambda fd: chdir(fd),
        fchmod=lambda fd, mode: functions["chmod"](fd, mode),
        fchown=lambda fd, uid, gid: functions["chown"](fd, uid, gid),
        scandir=scandir,
        getcwd=lambda: shadow.name_of(real.getcwd()),
        getcwdb=lambda: os.fsencode(shadow.name_of(real.getcwd())),
    )


def _redirected(name: str, *finders: Optional[Finder]) -> Callable[..., Any]:
    """Return a version of the `os` function `name` that redirects its paths into the sandbox.

    `finders` has one function for each leading argument, which maps the job's path to the path to
    use. None leaves that argument as it is.
    """
    original = getattr(real, name)
    keywords = ["path"] if len(finders) == 1 else ["src", "dst"]
    changes = name in ("chmod", "chown", "lchown", "utime", "setxattr", "removexattr")

    def redirected(*arguments: Any, **options: Any) -> Any:
        """Call the original `os` function with its paths redirected into the sandbox."""
        given = list(arguments) + [options.pop(key) for key in keywords if key in options]
        given = given or (["."] if name == "listdir" else [])
        follow = options.get("follow_symlinks", name not in ("lstat", "readlink", "lchown"))
        places = list(given)
        try:
            for index, (keyword, finder) in enumerate(zip(keywords[: len(given)], finders)):
                if finder and (changes or name == "listdir" or not isinstance(given[index], int)):
                    folder = options.pop(keyword + "_dir_fd", options.pop("dir_fd", None))
                    places[index] = _place(given[index], folder, finder, follow)
            while True:
                with contextlib.suppress(InterruptedError):  # by a signal, while the call was held
                    return original(*places, **options)
        except OSError as error:
            if changes and error.strerror == TOO_LARGE:
                return None  # changing permissions or times is not worth copying a large file
            error.filename = given[0] if isinstance(given[0], int) else os.fspath(given[0])
            if len(finders) == 2:
                error.filename2 = os.fspath(given[1])
            raise

    return redirected


def _place(path: Any, folder: Optional[int], finder: Finder, follow: bool) -> Any:
    """Return the path to use in the sandbox for one path argument, as `finder` maps it.

    The argument may be text, bytes or a file descriptor, or be relative to the descriptor `folder`.
    """
    named = _named(path)
    text = os.fsdecode(named)
    if not text or isinstance(path, int) and (text[0] != "/" or text.endswith(" (deleted)")):
        return path
    if folder is not None:
        text = os.path.join(_named(folder), text)
    slash = "/" if text.endswith("/") else ""
    place = finder(text, follow or bool(slash)) + slash
    return os.fsencode(place) if isinstance(named, bytes) else place


def _named(path: Any) -> Any:
    """Return the path of a path-like object or a descriptor."""
    if isinstance(path, int):
        return real.readlink("/proc/self/fd/{}".format(path))
    return "." if path is None else os.fspath(path)


def _opening(shadow: ShadowTree) -> Callable[..., Any]:
    """Return a version of the built-in `open` that redirects paths into the sandbox."""
    untouched, changes = shadow.untouched, shadow.changes

    def opener(path: Any, flags: int) -> int:
        """Open a file through `os.open`, which redirects the path into the sandbox."""
        return os.open(path, flags, 0o666)

    def opening(file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        """Replace the built-in `open`: open the sandbox's copy of a file, where one is needed."""
        # Reading a dataset takes this path, so it is kept short.
        if mode in _READING and str(file).rpartition("/")[0] in untouched:  # noqa: SIM102
            if changes[0] == shadow.changes_seen:
                return _open(file, mode, *rest, **options) if rest or options else _open(file, mode)
        if len(rest) < 6 and not options.get("opener"):
            options["opener"] = opener  # which leaves the file object the name that it was given
        return _open(file, mode, *rest, **options)

    return opening


def _starting(shadow: ShadowTree, original: Any, *arguments: Any, **options: Any) -> Any:
    """Start a subprocess, with its `cwd` redirected to the sandbox's copy of that folder."""
    if options.get("cwd") is not None and os.path.isdir(options["cwd"]):
        options["cwd"] = shadow.own_folder(os.fsdecode(options["cwd"]))
    return original(*arguments, **options)


def _with_socket(shadow: ShadowTree, name: str, original: Any, sock: Any, address: Any) -> None:
    """Bind or connect a socket, with a Unix socket's path redirected into the sandbox."""
    path = os.fsdecode(address) if sock.family == socket.AF_UNIX else ""
    if not path or path.startswith(("\0", "/proc/")):
        return original(sock, address)
    place = shadow.to_read(path)
    if name == "bind" and not mode_at(place):
        place = shadow.to_add(path)
    if len(place) < LONGEST_SOCKET_PATH:
        return original(sock, place)
    with sockets.short_path(*os.path.split(place)) as short:
        original(sock, short)


class _DirEntry:
    """Stands in for `os.DirEntry`, which would expose the sandbox's symlinks to the real files."""

    def __init__(self, folder: Any, name: Any) -> None:
        self._whole = os.path.join(_named(folder), name)
        self.name, self.path = name, name if isinstance(folder, int) else self._whole

    def __fspath__(self) -> Any:
        return self.path

    def inode(self) -> int:
        """Return the entry's inode number."""
        return self.stat(follow_symlinks=False).st_ino

    def is_junction(self) -> bool:
        """Return False, since only Windows has junctions."""
        return False

    def _is(self, kind: Callable[[int], bool], *, follow_symlinks: bool = True) -> bool:
        """Say whether the directory entry's mode passes the test `kind`, such as `stat.S_ISDIR`."""
        with contextlib.suppress(FileNotFoundError):
            return kind(self.stat(follow_symlinks=follow_symlinks).st_mode)
        return False

    is_dir = functools.partialmethod(_is, S_ISDIR)
    is_file = functools.partialmethod(_is, S_ISREG)
    is_symlink = functools.partialmethod(_is, S_ISLNK, follow_symlinks=False)

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """Return `os.stat` of the directory entry, as the job sees it in the sandbox."""
        return os.stat(self._whole, follow_symlinks=follow_symlinks)


class _Entries(map):
    """An iterator that can be closed, as the result of `os.scandir` can."""

    def close(self, *error: Any) -> None:
        """Do nothing, since unlike the result of `os.scandir`, this iterator has no open folder."""

    __enter__, __exit__ = map.__iter__, close


def _replace_everywhere(replacements: Dict[Any, Any]) -> None:
    """Replace functions in every loaded module, since some keep their own references."""

    by_identity = {id(old): replacement for old, replacement in replacements.items()}

    def new(value: Any) -> Any:
        """Return the replacement for `value` if it is a replaced function, or else `value`."""
        return by_identity.get(id(value), value)

    modules = [m for name, m in sys.modules.items() if isinstance(m, type(os)) and name != __name__]
    tables = [object.__getattribute__(module, "__dict__") for module in modules]
    if "numpy.lib._datasource" in sys.modules:
        tables.append(sys.modules["numpy.lib._datasource"]._file_openers._file_openers)  # noqa: SLF001
    for table in tables:
        table.update({key: new(v) for key, v in list(table.items()) if new(v) is not v})
    for module in (tempfile, pathlib, glob):
        for owner in [member for member in vars(module).values() if isinstance(member, type)]:
            for name, value in list(vars(owner).items()):
                function = value.__func__ if isinstance(value, staticmethod) else value
                if new(function) is not function:
                    setattr(owner, name, staticmethod(new(function)))
                elif getattr(function, "__defaults__", None):
                    function.__defaults__ = tuple(map(new, function.__defaults__))


def _refuse_what_got_past(shadow: ShadowTree, event: str, arguments: Any) -> None:
    """Audit hook that raises PermissionError before one of the user's real files is changed.

    It catches calls that bypass the sandbox's path redirection, such as `io.FileIO`.
    """
    if event == "open" and not arguments[2] & _WRITING or event not in _REMOVING + _CHANGING:
        return
    if sys._getframe(1).f_globals.get("__package__") == __package__:
        return
    for path in arguments[: 2 if event == "os.rename" else 1]:
        try:
            opened = real.open(path, kernel.O_PATH | (os.O_NOFOLLOW if event in _REMOVING else 0))
        except (OSError, TypeError):
            continue
        place = _named(opened)
        real.close(opened)
        if place[0] == "/" and shadow.is_users(place):
            raise PermissionError(errno.EACCES, "slowbook protects this file", path)
