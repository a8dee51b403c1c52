"""The estimate of the whole run, against the same command under plain Python.

Give it a folder with clones of pytorch/examples, karpathy/nanoGPT and karpathy/minGPT. The texts
that they train on are cut from the WikiText-2 files in the first.
"""

import pickle
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import harness

# Of our own scripts: a command, and any text that is replaced to shorten its run.
OWN = {
    "commands.py --epochs 300": ("", ""),
    "genes.py --epochs 3": ("", ""),
    "replies.py --steps 1500": ("", ""),
    "retrieval.py --threads 2 --rounds 30": ("", ""),
    "signs.py": ("EPOCHS = 200", "EPOCHS = 3"),
    "lidar.py": ("epochs=10_000", "epochs=250"),
}
NANO = "--device=cpu --compile=False --n_layer=2 --n_head=2 --n_embd=64 --max_iters=2000"
NANO += " --eval_interval=250 --eval_iters=50 --block_size=64 --batch_size=12"
PUBLIC = {
    "main.py --epochs 4 --data text": "examples/word_language_model",
    "main.py --epochs 3 --data text --model Transformer": "examples/word_language_model",
    f"train.py config/train_shakespeare_char.py {NANO}": "nanoGPT",
    "adder.py --trainer.max_iters=2000 --trainer.num_workers=0": "minGPT",
}


def prepare(command: str, clones: Path) -> None:
    if command in OWN:
        source = (harness.HERE / "scripts" / command.split()[0]).read_text()
        Path(command.split()[0]).write_text(source.replace(*OWN[command]))
        return
    shutil.copytree(
        clones / PUBLIC[command], ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git")
    )
    text = (clones / "examples/word_language_model/data/wikitext-2/valid.txt").read_text()
    if command.startswith("main.py"):
        Path("text").mkdir()
        for name, lines in (
            ("train", slice(900)),
            ("valid", slice(900, 1200)),
            ("test", slice(1200, 1500)),
        ):
            Path(f"text/{name}.txt").write_text("\n".join(text.splitlines()[lines]))
    elif command.startswith("train.py"):
        letters = np.frombuffer(text.encode(), np.uint8).astype(np.uint16)
        letters[:900_000].tofile("data/shakespeare_char/train.bin")
        letters[900_000:].tofile("data/shakespeare_char/val.bin")
        Path("data/shakespeare_char/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 256}))
    else:
        shutil.copy("projects/adder/adder.py", ".")


def measure(command: str) -> harness.Row:
    prepare(command, CLONES)
    finding, _ = harness.examined(command)
    began = time.monotonic()
    subprocess.run([sys.executable, *shlex.split(command)], check=True, capture_output=True)
    plain, estimate = time.monotonic() - began, finding["details"].get("whole_run") or {}
    return {"plain": plain, "estimate": estimate.get("seconds"), "parts": estimate.get("parts")}


if __name__ == "__main__":
    CLONES = Path(sys.argv[1]).resolve()
    rows = harness.record("whole_runs", [{"command": each} for each in [*OWN, *PUBLIC]], measure)
    rows["error"] = rows.estimate.astype(float) / rows.plain - 1
    rows["command"] = rows.command.str[:50]
    print(rows[["command", "plain", "estimate", "error"]].round(2))
    print(f"Within 15%: {(rows.error.abs() <= 0.15).sum()} of {len(rows)}")
