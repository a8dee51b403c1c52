"""The jobs of unseen_jobs.py, each with its known fix and the lines that a right answer shows.

The fixes and lines are model-labelled, and were written down before slowbook ran on any of them.
"""

from typing import NamedTuple

Edit = tuple[str, str, str]  # a file, a text in it, and what replaces that


class Job(NamedTuple):
    command: str
    lines: list[str]  # that the fix changes or makes cheaper, as FILE:NUMBER
    fix: list[Edit]
    steps: int  # the backward passes on which a plain timer measures it
    fix_flags: str = ""
    repository: str = ""  # empty for a script in unseen/
    folder: str = ""  # of the repository, in which the command is run
    data: str = ""  # code that writes its data
    repairs: list[Edit] = []  # that it needs with today's libraries
    import_path: str = ""
    worker_flags: str = ""  # that give it fewer loader workers, if it has any


def script(name: str, lines: list[int], steps: int, *edits: tuple[str, str]) -> Job:
    fix = [(name, old, new) for old, new in edits]
    return Job(name, [f"{name}:{number}" for number in lines], fix, steps)


SCRIPTS = {
    "patients": script(
        "patients.py",
        [21, 22, 25],
        200,
        ("[{name: batch[name][row] for name in batch} for row in range(size)]", "[batch]"),
    ),
    "brainwaves": script(
        "brainwaves.py",
        [27],
        60,
        ('.iloc[index][["label", "start", "stop"]]', "[index]"),
        (
            'pd.DataFrame(columns | {"subject": "first"})',
            "pd.DataFrame(columns).to_numpy()",
        ),
    ),
    "speakers": script(
        "speakers.py",
        [17, 18, 19],
        25,
        (
            "    scores = torch.zeros",
            "    return cosine_similarity(voices.flatten(0, 1)[:, None], averages, dim=2)\n"
            "    scores = torch.zeros",
        ),
    ),
    "experts": script(
        "experts.py",
        [24],
        30,
        (
            "for step in",
            "pairs = [[w.data for w in m.parameters()] for m in (previous, experts)]\nfor step in",
        ),
        ("previous.load_state_dict(experts.state_dict())", "torch._foreach_copy_(*pairs)"),
    ),
    "neighbours": script(
        "neighbours.py",
        [16],
        30,
        ("torch.multinomial(weights, NEGATIVES)", "torch.randint(2 * BATCH, (BATCH, NEGATIVES))"),
    ),
    "clips": script(
        "clips.py",
        [14, 15, 16, 17, 21],
        30,
        ("def filters", "import functools\n@functools.cache\ndef filters"),
    ),
    "influence": script("influence.py", [18], 20, ("@ confidence.diag()", "* confidence")),
    "reaching": script("reaching.py", [26], 120, (".copy()", "")),
    "games": script(
        "games.py",
        [23, 24, 28],
        30,
        ("[draw_games(1)[0] for _ in range(size)]", "draw_games(size)"),
    ),
    "chains": script(
        "chains.py",
        [15],
        15,
        ("[potentials[:, position] for position in range(LENGTH)]", "potentials.unbind(1)"),
    ),
}

DIGITS = """
import pathlib, struct, numpy
folder = pathlib.Path("../../data/mnist/MNIST/raw")
folder.mkdir(parents=True)
for name, count in (("train", 60000), ("t10k", 10000)):
    pixels = numpy.random.default_rng(count).integers(256, size=(count, 784), dtype="uint8")
    header = struct.pack(">4i", 2051, count, 28, 28)
    (folder / f"{name}-images-idx3-ubyte").write_bytes(header + pixels.tobytes())
    labels = struct.pack(">2i", 2049, count) + (pixels[:, 0] % 10).tobytes()
    (folder / f"{name}-labels-idx1-ubyte").write_bytes(labels)
"""
DIGITS_IN_MEMORY = """digits = dataloader.dataset
digits = torch.utils.data.TensorDataset(digits.data[:, None] / 127.5 - 1, digits.targets)
dataloader = DataLoader(digits, opt.batch_size, shuffle=True)
"""
PAPERS = """
import numpy
papers = numpy.unique(numpy.loadtxt("../data/cora/cora.cites", dtype=int))
words = numpy.random.default_rng(0).random((len(papers), 1433)) < 0.013
numpy.savetxt("../data/cora/cora.content", numpy.c_[papers, words, papers % 7], fmt="%d")
"""
TEXT = """
import pathlib, random
random.seed(0)
words = pathlib.Path("README.md").read_text().split()
pathlib.Path("text.txt").write_text(" ".join(random.choices(words, k=150_000)))
"""
SERIES = """
import numpy, pandas
values = numpy.random.default_rng(0).normal(size=(17420, 7)).cumsum(0)
dates = pandas.date_range("2016-07-01", periods=17420, freq="h", name="date")
pandas.DataFrame(values, dates, [*"abcdef", "OT"]).to_csv("ETTh1.csv")
"""

PROJECTS = {
    "gan": Job(
        "gan.py",
        ["gan.py:98", "gan.py:122"],
        [("gan.py", "# Optimizers\n", DIGITS_IN_MEMORY)],
        120,
        repository="eriklindernoren/PyTorch-GAN",
        folder="implementations/gan",
        data=DIGITS,
    ),
    "pygcn": Job(
        "train.py",
        ["layers.py:32"],
        [("train.py", "= load_data()\n", "= load_data()\nfeatures = features.to_sparse_csr()\n")],
        150,
        repository="tkipf/pygcn",
        folder="pygcn",
        data=PAPERS,
        import_path="..",
    ),
    "char-rnn": Job(
        "train.py text.txt",
        ["helpers.py:25"],
        [
            (
                "helpers.py",
                "(string):\n",
                "(string):\n    return torch.tensor([all_characters.index(c) for c in string])\n",
            )
        ],
        5,
        repository="spro/char-rnn.pytorch",
        data=TEXT,
        repairs=[("train.py", ".data[0]", ".item()")],
    ),
    "dlinear": Job(
        "run_longExp.py --is_training 1 --model_id a --model DLinear --data ETTh1 --root_path ."
        " --seq_len 336 --itr 1",
        ["data_factory.py:47", "exp_main.py:126", "exp_main.py:57"],
        [],
        260,
        fix_flags="--num_workers 0",
        repository="cure-lab/LTSF-Linear",
        data=SERIES,
        repairs=[("utils/tools.py", "np.Inf", "np.inf")],
        worker_flags="--num_workers 0",
    ),
    "lightgcn": Job(
        "main.py --dataset lastfm",
        ["model.py:166"],
        [("model.py", ".getSparseGraph()", ".getSparseGraph().to_sparse_csr()")],
        21,
        repository="gusye1234/LightGCN-PyTorch",
        folder="code",
    ),
    "makemore": Job(
        "makemore.py --max-steps 20000",
        ["makemore.py:662", "makemore.py:685"],
        [("makemore.py", "eps=1e-8)", "eps=1e-8, fused=True)")],
        100,
        repository="karpathy/makemore",
        worker_flags="--num-workers 0",
    ),
    "rotate": Job(
        "codes/run.py --do_train --data_path data/wn18rr --model RotatE -de -b 256 -n 64 -d 100"
        " -adv -save out",
        ["model.py:224", "model.py:225"],
        [
            (
                "codes/model.py",
                "torch.stack([re_score, im_score], dim = 0)",
                "torch.hypot(re_score, im_score)",
            ),
            ("codes/model.py", ".norm(dim = 0)", ""),
        ],
        8,
        repository="DeepGraphLearning/KnowledgeGraphEmbedding",
        repairs=[("codes/dataloader.py", "np.in1d", "np.isin")],
        worker_flags="-cpu 2",
    ),
    "sac": Job(
        "sac.py",
        ["sac.py:83", "sac.py:88", "sac.py:112"],
        [
            ("sac.py", f"lr={rate})", f"lr={rate}, fused=True)")
            for rate in ("learning_rate", "lr_alpha")
        ],
        2400,
        repository="seungeunrho/minimalRL",
        repairs=[("sac.py", "import gym", "import gymnasium as gym")],
    ),
}
JOBS = SCRIPTS | PROJECTS
