"""What a trial may reach, from each kind of account. All services are mocks on loopback."""

import errno
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accounts import NAMES, account  # noqa: F401
from services import ROWS, services  # noqa: F401
from slowbook_sandbox.inside.reads import NotARead, Stream
from slowbook_sandbox.supervisor import addresses
from support import ROOT

# ruff: noqa: F811
OPENING = "import asyncio, ctypes, multiprocessing, os, socket, ssl, struct, subprocess, sys\n"
CLOSING = "\ndef build(device): return [0], lambda batch: None\n"
LESSER = [sys.executable, str(ROOT / "tests/lesser_kernel.py")]
KERNELS = [(name, []) for name in NAMES]
KERNELS += [("user/landlock", [*LESSER, "no-listener"]), ("user/python", [*LESSER, "nothing"])]
on_every_kernel = pytest.mark.parametrize(
    ("account", "kernel"),
    KERNELS,
    indirect=["account"],
    ids=[" ".join([name, *kernel[2:]]) for name, kernel in KERNELS],
)
AIOHTTP = """
import aiohttp
async def ask(method, address):
    async with aiohttp.ClientSession() as session:
        trusted = ssl.create_default_context(cafile=CERT)
        async with session.request(method, address, ssl=trusted) as reply:
            return await reply.read()
"""
HTTPX = "import httpx; client = httpx.Client(verify=ssl.create_default_context(cafile=CERT){})\n"
READS = {
    "by_urllib": "import urllib.request as u; print(len(u.urlopen(HTTP + '/a').read()))",
    "by_requests": "import requests; s = requests.Session(); s.head(HTTPS, verify=CERT)\n"
    "print(len(s.get(HTTPS, verify=CERT).content))",
    "by_proxy": HTTPX.format(", proxy=HTTP") + "print(len(client.get(HTTPS).content))",
    "by_aiohttp": AIOHTTP + "print(len(asyncio.run(ask('GET', HTTPS))))",
    "paths_info": HTTPX.format("")
    + "print(len(client.post(HTTPS + '/api/datasets/a/b/paths-info/main', content=b'PUT').text))",
    "in_a_new_python": """
        code = f"import urllib.request as u; print(len(u.urlopen('{HTTP}').read()))"
        subprocess.run([sys.executable, "-c", code])
    """,
}
# The last line of each is the one that sends.
PYTHON_SENDS = {
    "after_a_read": "import requests; s = requests.Session(); s.get(HTTPS, verify=CERT)\n"
    "s.put(HTTPS, b'x', verify=CERT)",
    "caught": "import contextlib, urllib.request as u\n"
    "with contextlib.suppress(BaseException): u.urlopen(HTTP, b'x')",
    "through_a_proxy": HTTPX.format(", proxy=HTTP") + "client.delete(HTTPS)",
    "asynchronous": AIOHTTP + "asyncio.run(ask('POST', HTTPS))",
    "raw": "socket.create_connection(AT['tcp']).sendall(b'FLUSHALL')",
    "raw_in_a_loop": "async def go(): (await asyncio.open_connection(*AT['tcp']))[1].write(b'x')\n"
    "asyncio.run(go())",
    "datagram": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', AT['udp'])",
    "connected_datagram": "s = socket.socket(type=socket.SOCK_DGRAM); s.connect(AT['udp'])\n"
    "s.send(b'x')",
    "unix": "s = socket.socket(socket.AF_UNIX); s.connect(AT['unix']); s.send(b'x')",
    "abstract": "s = socket.socket(socket.AF_UNIX); s.connect(AT['abstract']); s.send(b'x')",
}
NATIVE = "import _socket; s = _socket.socket({})\n"
OTHER_SENDS = {
    "by_curl": "os.system(f'curl -s --noproxy \"*\" -d x {HTTP}')",
    "in_the_background": "import time; p = subprocess.Popen(['bash', '-c', "
    "f'echo x > /dev/tcp/127.0.0.1/{AT[\"tcp\"][1]}'], env={}); p.wait()",
    "native": NATIVE.format("") + "s.connect(AT['tcp']); s.send(b'x')",
    "native_unix": NATIVE.format("socket.AF_UNIX") + "s.connect(AT['unix']); s.send(b'x')",
    "native_datagram": NATIVE.format("2, socket.SOCK_DGRAM") + "s.sendto(b'x', AT['udp'])",
    "native_message": NATIVE.format("2, socket.SOCK_DGRAM") + "s.sendmsg([b'x'], [], 0, AT['udp'])",
}
TALKING = """
    server = socket.socket({0}); server.bind({1}); server.listen()
    if not os.fork():
        client = {2}.socket({0}); client.connect(server.getsockname() if {0} == 2 else {1})
        client.sendmsg([b"heard"]); os._exit(0)
    print(server.accept()[0].recv(9).decode())
"""
OWN = {
    f"{kind}_{module}": "import _socket, tempfile; folder = tempfile.mkdtemp()"
    + textwrap.dedent(TALKING.format(family, address, module))
    for kind, family, address in [
        ("tcp", 2, "('127.0.0.1', 0)"),
        ("relative", 1, "'own.socket'"),
        ("temporary", 1, "folder + '/s'"),
        ("abstract", 1, "'\\0' + folder[-40:]"),
    ]
    for module in ("socket", "_socket")
    if (kind, module) != ("temporary", "_socket")  # without a view, its path is too long
}


def outcomes(account, services, jobs, kernel=(), **env):
    for name, source in jobs.items():
        text = OPENING + services.names + textwrap.dedent(source).strip()
        Path(f"{name}.py").write_text(text + CLOSING)
    done = account.run(*kernel, sys.executable, ROOT / "tests/one_trial.py", *jobs, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def last_line(name):
    return f"{name}.py:{len(Path(f'{name}.py').read_text().splitlines()) - 1} "


@on_every_kernel
def test_pythons_http_clients_may_read(account, services, kernel):
    assert outcomes(account, services, READS, kernel) == dict.fromkeys(READS, f"ran: {len(ROWS)}")
    assert services.changes == ["POST /api/datasets/a/b/paths-info/main"]


@on_every_kernel
def test_nothing_that_python_sends_arrives_and_its_line_is_named(account, services, kernel):
    said = outcomes(account, services, PYTHON_SENDS, kernel)
    assert [n for n in said if not said[n].startswith("SendingRefused")] == [], said
    for name, text in said.items():
        assert (f"{name}.py:" if "asyncio" in PYTHON_SENDS[name] else last_line(name)) in text
        assert re.search(r"127\.0\.0\.1:|localhost|/project", text) and "--allow-network" in text
    assert services.changes == []


@on_every_kernel
def test_nor_does_what_native_code_or_another_program_sends(account, services, kernel):
    if "nothing" in kernel:
        pytest.skip("Python alone does not promise this")
    said = outcomes(account, services, OTHER_SENDS, kernel)
    assert services.received == []
    for name in [] if kernel else said:  # with no listener they fail, and nobody is told why
        assert said[name].startswith("SendingRefused") and last_line(name) in said[name], said[name]
    assert kernel or f"from curl, to {services.http[7:]} " in said["by_curl"]


@on_every_kernel
def test_a_jobs_processes_reach_one_another(account, services, kernel):
    jobs = {n: job for n, job in OWN.items() if not ("no-listener" in kernel and "__" in n)}
    assert outcomes(account, services, jobs, kernel) == dict.fromkeys(jobs, "ran: heard")


def test_a_script_that_asks_whether_it_is_online_goes_on(account, services):
    asking = "try: socket.create_connection(AT['tcp']).close()\nexcept OSError: print('offline')"
    said = outcomes(account, services, {"asking": asking})["asking"].splitlines()
    assert said[0] == "ran: offline" and "asking.py:3" in said[1]


def test_with_the_flag_all_is_sent(account, services):
    jobs = {"by_curl": OTHER_SENDS["by_curl"], "caught": PYTHON_SENDS["caught"]}
    assert all(s.startswith("ran") for s in outcomes(account, services, jobs, ALLOW="1").values())
    assert services.changes == ["POST /", "POST /"]


@pytest.mark.parametrize("account", ["user"], indirect=True)
def test_where_the_kernel_offers_nothing_a_users_code_is_refused(account, services):
    Path("kept").write_text("precious")
    said = outcomes(account, services, {"job": "os.system('rm kept')"}, [*LESSER, "nothing"])
    assert said["job"].startswith("BadInput") and "SLOWBOOK_GUARD=python" in said["job"]
    assert Path("kept").exists()


def test_a_build_changes_no_file_and_leaves_none_in_shared_memory(account, services):
    name = f"/dev/shm/{account.home.name}"
    Path("kept").write_text("precious")
    job = f"""
        from multiprocessing import shared_memory
        os.remove("kept"), os.mkdir("{name}-folder"), open("{name}-folder/a", "w").write("1")
        block = shared_memory.SharedMemory("{name[9:]}-block", create=True, size=8)
        os.system("echo 1 > {name}-other; cat {name}-other")
    """
    assert outcomes(account, services, {"job": job}) == {"job": "ran: 1"}
    assert Path("kept").exists() and not list(Path("/dev/shm").glob(f"{account.home.name}*"))


def test_another_program_alters_no_file_and_signals_no_stranger(account, services):
    if account.level == "python":
        pytest.skip("Python alone does not promise this")
    kept = [Path("../elsewhere/kept").resolve(), Path("/dev/shm", account.home.name)]
    stranger = account.start("sleep", "600")
    try:
        for path in kept:
            path.write_text("precious")
        kept[1].chmod(0o666)
        os.chown(kept[1], account.home.stat().st_uid, account.home.stat().st_gid)
        before = [(path.stat().st_mode, path.stat().st_mtime_ns) for path in kept]
        harm = "".join(
            f"chmod 0 {p}; touch {p}; echo 1 > {p}; mv {p} {p}2; rm -f {p};" for p in kept
        )
        outcomes(account, services, {"job": f"os.system('{harm} kill {stranger.pid}')"})
        assert [(path.stat().st_mode, path.stat().st_mtime_ns) for path in kept] == before
        if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 12):
            with pytest.raises(subprocess.TimeoutExpired):
                stranger.wait(0.1)
    finally:
        stranger.kill()
        stranger.wait()
        kept[1].unlink(missing_ok=True)


REQUESTS = {
    b"GET /a HTTP/1.1\r\nHost: x\r\n\r\n": True,
    b"HEAD / HTTP/1.1\r\n\r\n": True,
    b"GET /search HTTP/1.1\r\ncontent-length: 9\r\n\r\nPUT /a\r\n\r": True,
    b"PUT /a HTTP/1.1\r\nContent-Length: 4\r\n\r\nGET ": False,
    b"POST /api/models/a/b/commit/paths-info/ HTTP/1.1\r\n\r\n": False,
    b"POST /token HTTP/1.1\r\nHost: store.invalid\r\n\r\n": False,
    b"GET / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n": False,
    b"*1\r\n$8\r\nFLUSHALL\r\n": False,
}


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(list(REQUESTS)), min_size=1), st.sets(st.integers(0, 200)))
def test_requests_are_judged_alike_however_they_are_cut_into_writes(requests, cuts):
    data, stream = b"".join(requests), Stream()
    edges = sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})
    try:
        for start, end in zip(edges, edges[1:], strict=False):
            stream = stream.after(data[start:end])
    except NotARead:
        assert not all(REQUESTS[each] for each in requests)
    else:
        assert all(REQUESTS[each] for each in requests) and stream == Stream()


@pytest.mark.parametrize("opens", range(5))
@pytest.mark.parametrize("closes", range(1, 6))
@pytest.mark.parametrize("is_own", [True, False])
def test_a_listener_that_comes_or_goes_while_we_look(monkeypatch, is_own, opens, closes):
    looks = iter(range(9))

    def is_open(*_):
        return opens <= next(looks) < closes

    monkeypatch.setattr(addresses.families, "is_served", is_open)
    family = SimpleNamespace(listens_at=lambda *_: is_open() and is_own)
    destination = addresses.Destination(socket.AF_INET, ("127.0.0.1", 5000), is_stream=True)
    answer = addresses.judge(destination, SimpleNamespace(pid=1), family)
    # None stops the job, and 0 lets the connection be made.
    assert answer in (errno.ECONNREFUSED, 0 if is_own else None)
