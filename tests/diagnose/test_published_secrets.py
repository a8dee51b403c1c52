"""Seeded, made-up secrets go in by every way that we know, and are sought in every file written."""

import random
import shlex
import string
from pathlib import Path

import pytest

from support import slowbook
from test_commits import commit, git

# Each is escaped by HTML, JSON, Markdown, a shell or an address.
AWKWARD = "&<>|*_`#%+/~$!é"
QUOTES = "'\" \\"
JOB = """
import os, sys, torch, urllib.parse
from clock import spend
os.environ.update(line.strip().split("=", 1) for line in open(".env", encoding="utf-8"))
token = os.environ["SERVICE_TOKEN"]
def report(api_key, address): return {seconds}
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.001)
for step in range(10**6):
    (spend(0.01) or model(torch.ones(4, 2))).sum().backward(); optimizer.step()
    spend(report(api_key="{on_a_line}", address="https://a.invalid/x?X-Amz-Signature={signed}"))
    {last_line}
"""
FAILING = (
    "print(sys.argv, repr(token), token.encode(), urllib.parse.quote_plus(token)); "
    "raise OSError('403 for https://a.invalid/' + token + '/rows', os.environ['OTHER_SECRET'])"
)


class Secrets:
    """Each is words with awkward characters between them, so that half a leak is seen too."""

    def __init__(self, seed):
        self.random, self.words = random.Random(seed), []

    def new(self, between=AWKWARD):
        letters = string.ascii_lowercase
        words = ["".join(self.random.choices(letters, k=7)) + str(n) for n in range(3)]
        self.words += words
        return "".join(word + self.random.choice(between) for word in words[:-1]) + words[-1]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("ending", ["a regression check fails", "a diagnosis", "the job fails"])
@pytest.mark.matrix
def test_no_part_of_a_secret_is_in_any_file(fake_clock, monkeypatch, ending, seed):
    secrets = Secrets(f"{ending} {seed}")
    Path(".env").write_text(f"SERVICE_TOKEN={secrets.new()}\n")
    monkeypatch.setenv("OTHER_SECRET", secrets.new())
    parts = {"on_a_line": secrets.new(), "signed": secrets.new("%-_")}
    parts["last_line"] = FAILING if ending == "the job fails" else "pass"
    git("init", "--quiet")
    for seconds in (0, 0.03):
        commit({"train.py": JOB.format(seconds=seconds, **parts)})
    password, token = secrets.new(QUOTES), secrets.new()
    target = shlex.join(["train.py", "--password", password, f"--hf_token={token}"])
    if ending == "a regression check fails":
        options = ["--git", "HEAD~1,HEAD", "--fail-if-slower", 5, "--steps", 4]
        done = slowbook("compare", target, *options, "--device", "cpu")
    else:
        done = slowbook("diagnose", target, "--budget", 4, "--device", "cpu")
    assert (
        done.returncode
        == {"a regression check fails": 3, "a diagnosis": 0, "the job fails": 1}[ending]
    )
    files = [path for path in Path().glob("r*s/**/*") if path.is_file()]
    (page,) = (path for path in Path("reports").iterdir() if path.name != "index.html")
    assert ("403 for" if ending == "the job fails" else "report(api_key=") in page.read_text()
    for path in files:
        written = bytes(path) + path.read_bytes()
        assert not [word for word in secrets.words if word.encode() in written], path
