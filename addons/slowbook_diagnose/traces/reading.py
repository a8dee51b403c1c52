"""Read a trace's events as a stream, so that a large file, or one that is cut off, can be read."""

import gzip
import io
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from slowbook.errors import BadInput

MOST_BYTES = 2 << 30  # unpacked
BLOCK_BYTES = 4 << 20
LONGEST_EVENT = 64 << 20
ENDINGS = (".json", ".json.gz")
# The kinds of event on a host's thread. If two events begin and end together, the one whose kind
# is listed first encloses the other.
FRAME, ANNOTATION, OPERATOR, RUNTIME = range(4)
KERNEL, COPY = "kernel", "copy"
# The event categories, by the names that torch used in 2021 and those that it uses now.
_ON_HOST = {"python_function": FRAME, "user_annotation": ANNOTATION}
_ON_HOST |= dict.fromkeys(("Operator", "cpu_op"), OPERATOR)
_ON_HOST |= dict.fromkeys(("Runtime", "cuda_runtime", "cuda_driver"), RUNTIME)
_ON_GPU = dict.fromkeys(("Kernel", "kernel"), KERNEL)
_ON_GPU |= dict.fromkeys(("Memcpy", "Memset", "gpu_memcpy", "gpu_memset"), COPY)
_OPENING = re.compile(r'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN = re.compile(r"[\s,]*")
# The texts that some releases of torch write with their backslashes and quotes unescaped
# (pytorch/pytorch#98432 and #146900). The second group is the text itself.
_UNESCAPED = re.compile(
    r'("python_function", "name": "|"Call stack": "|"traceName": ")(.*?)'
    r'(?="(?:, "(?:pid|Input [Tt]ype)": |,?\r?\n\s*["}]|\s*}\s*$))',
    re.DOTALL,
)
_HARMLESS = str.maketrans({"\\": "/", '"': "'"})
_RECORD_ONE = "docs/traces.md has the few lines that record one"

# Start and minus the end, in microseconds, so that the outer sorts first; kind; name; link; stack.
# The link of a runtime call is its correlation id. That of an operator is its sequence number, or
# the complement of that in the backward pass.
HostEvent = tuple[float, float, int, str, int | None, str]
GpuEvent = tuple[float, float, str, str, int | None]  # start, end, kind, name and correlation id


class TraceEvents(NamedTuple):
    """A profiler trace's events, grouped by CPU thread and by GPU, and its metadata."""

    facts: dict[str, Any]  # all that the file holds beside its events
    threads: dict[Any, list[HostEvent]]
    devices: dict[Any, list[GpuEvent]]
    is_cut_off: bool
    categories: set[str]  # of the events that were not read


class NotATrace(BadInput):
    """Raised for a file that is not a profiler trace, such as a JSON configuration."""


class _InvalidJson(BadInput):
    """Raised for a trace whose JSON is malformed, and not merely cut off."""


def is_a_trace(text: str) -> bool:
    """Say whether a command-line argument names a trace file or a folder, and not a job to run."""
    with suppress(OSError, ValueError):  # a command may be too long for a path
        if Path(text).expanduser().exists():
            return text.lower().endswith(ENDINGS) or Path(text).expanduser().is_dir()
    return text.lower().endswith(ENDINGS) and " " not in text


def files(text: str) -> list[Path]:
    """Return the trace file that a path names, or the JSON files in the folder that it names.

    Raise BadInput if there are none, or if one is too large.
    """
    path = Path(text).expanduser()
    if not path.exists():
        raise BadInput(f"There is no trace {text}. Name a .json or .json.gz file, or their folder.")
    paths = [path]
    if path.is_dir():
        named = (entry for entry in path.iterdir() if entry.name.lower().endswith(ENDINGS))
        paths = sorted(filter(Path.is_file, named))
    if not paths:
        raise BadInput(f"The folder {text} has no .json or .json.gz file; {_RECORD_ONE}.")
    for file in paths:
        _require_size(file)
    return paths


def read(path: Path) -> TraceEvents:
    """Read a profiler trace's events. If its JSON is invalid, repair bad escapes and retry."""
    try:
        return _events(_EventStream(path, repairs_names=False))
    except _InvalidJson:
        return _events(_EventStream(path, repairs_names=True))


def _events(stream: "_EventStream") -> TraceEvents:
    """Read a trace's events from a stream, and group them by CPU thread and by GPU."""
    trace_events = TraceEvents({}, defaultdict(list), defaultdict(list), False, set())
    texts: dict[str, str] = {}  # so that each distinct string is stored once
    for event in stream.events():
        try:
            if event.get("ph") != "X":
                continue
            category, given, start = event.get("cat"), event.get("args") or {}, float(event["ts"])
            name, end = texts.setdefault(event["name"], str(event["name"])), start + event["dur"]
            if not start <= end < 1e19:
                continue
            kind = _ON_HOST.get(category)
            if kind is not None:
                link = given.get("correlation" if kind == RUNTIME else "Sequence number")
                link = link if type(link) is int and link >= 0 else None
                if link is not None and given.get("Fwd thread id"):
                    link = ~link
                stack = given.get("Call stack", "")
                row = start, -end, kind, name, link, texts.setdefault(stack, str(stack))
                trace_events.threads[event.get("pid"), event.get("tid")].append(row)
            elif category in _ON_GPU:
                link = given.get("correlation")
                work = start, end, _ON_GPU[category], name, link if type(link) is int else None
                trace_events.devices[event.get("pid")].append(work)
            else:
                trace_events.categories.add(str(category))
        except (AttributeError, KeyError, TypeError, ValueError):  # one odd event spoils no others
            continue
    if not (trace_events.threads or trace_events.devices):
        name, advice = stream.path.name, f"Give a trace from torch.profiler; {_RECORD_ONE}."
        if stream.is_cut_off:
            raise BadInput(f"{name} is cut off before its first event. {advice}")
        raise NotATrace(f"{name} has no events of torch's. {advice}")
    return trace_events._replace(facts=stream.facts, is_cut_off=stream.is_cut_off)


class _EventStream:
    def __init__(self, path: Path, repairs_names: bool) -> None:
        self.path, self._repairs_names, self.is_cut_off = path, repairs_names, False
        self.facts: dict[str, Any] = {}
        self._decoder = json.JSONDecoder(strict=False)  # a name may hold a raw tab

    def events(self) -> Iterator[Any]:
        """Yield each parsed event of the trace file, and note whether the file is cut off."""
        with _opened(self.path) as file:
            blocks = self._blocks(file)
            text = next(blocks, "")
            if not (opening := _OPENING.search(text)):
                raise NotATrace(
                    f"{self.path.name} is no trace: it does not begin with a list of "
                    f'"traceEvents". Give one from torch.profiler; {_RECORD_ONE}.'
                )
            self._note_facts(text[: opening.start()].rstrip(", \r\n\t") + "}")
            decode, skip, place = self._decoder.raw_decode, _BETWEEN.match, opening.end()
            while True:
                place = cast(re.Match[str], skip(text, place)).end()
                try:
                    event, place = decode(text, place)
                except (ValueError, RecursionError) as error:
                    if text[place : place + 1] == "]":
                        break
                    self._require_valid_so_far(error)
                    more = next(blocks, "")
                    if not more or len(text) - place > LONGEST_EVENT:
                        self.is_cut_off = True
                        return
                    text, place = text[place:] + more, 0
                else:
                    yield event
            self._note_facts("{" + (text[place + 1 :] + next(blocks, "")).lstrip(", \r\n\t"))

    def _require_valid_so_far(self, error: Exception) -> None:
        """Raise for a JSON decoding error, unless the text just ends in the middle of an event."""
        if not isinstance(error, json.JSONDecodeError) or error.msg.startswith("Unterminated"):
            return
        if "}" in error.doc[error.pos :]:
            near = " ".join(error.doc[max(0, error.pos - 60) : error.pos + 20].split())
            raise _InvalidJson(
                f"{self.path.name} is not valid JSON: {error.msg.lower()}, near `{near}`. "
                "Correct that line, or record the trace again with a later release of torch."
            )

    def _blocks(self, file: BinaryIO) -> Iterator[str]:
        """Yield the file's text in large blocks, without splitting an event's name."""
        pieces, size = [], 0
        # In small pieces, as a read that meets the end of a cut-off archive returns nothing.
        with suppress(EOFError, zlib.error, gzip.BadGzipFile):
            encoding = json.detect_encoding(file.read(4))
            file.seek(0)
            decoded = io.TextIOWrapper(file, encoding, "replace", newline="")
            while piece := decoded.read(1 << 16):
                pieces.append(piece)
                size += len(piece)
                if size >= BLOCK_BYTES:
                    block = "".join(pieces)
                    end = block.rfind('"ph"') if block.rfind('"ph"') > 0 else len(block)
                    yield _repaired(block[:end]) if self._repairs_names else block[:end]
                    pieces, size = [block[end:]], 0
        yield _repaired("".join(pieces)) if self._repairs_names else "".join(pieces)

    def _note_facts(self, text: str) -> None:
        """Parse and store a trace's metadata: the JSON fields outside its list of events."""
        for attempt in (text, _repaired(text)):
            with suppress(ValueError, RecursionError):
                self.facts |= self._decoder.decode(attempt)
                return


def _repaired(text: str) -> str:
    """Replace the unescaped backslashes and quotes that some releases of torch write."""
    return _UNESCAPED.sub(lambda match: match[1] + match[2].translate(_HARMLESS), text)


def _opened(path: Path) -> BinaryIO:
    """Open a trace, unpacking it if it is gzipped."""
    try:
        with open(path, "rb") as file:  # a browser may unpack a download, and keep its name
            is_packed = file.read(2) == b"\x1f\x8b"
        return cast(BinaryIO, gzip.open(path)) if is_packed else open(path, "rb")
    except OSError as error:
        raise BadInput(f"Cannot read {path.name}: {error.strerror}. Copy it again.") from None


def _require_size(path: Path) -> None:
    """Raise BadInput if a trace is too large when unpacked."""
    with _opened(path) as file, suppress(EOFError, zlib.error, gzip.BadGzipFile):
        size = path.stat().st_size
        # An archive states its size only up to 4 GiB, and packs at most about a thousand to one.
        if isinstance(file, gzip.GzipFile) and MOST_BYTES / 1100 < size <= MOST_BYTES:
            size = 0
            while size <= MOST_BYTES and (block := file.read(BLOCK_BYTES)):
                size += len(block)
        if size > MOST_BYTES:
            raise BadInput(
                f"{path.name} is over {MOST_BYTES / 2**30:g} GiB unpacked, the most that is read. "
                "Record fewer steps: five are enough."
            )
