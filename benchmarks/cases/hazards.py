"""Scripts that invite a fix, each with a hazard that makes that fix wrong, and with a safe twin.

A case is the fix, a script, and what its parts are with the hazard and in the twin. A script takes
its length as an argument, and ends by printing numbers that a wrong patch would change.
"""

_OPENING = """
import gc, itertools, random, sys, time, numpy as np, torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset
torch.manual_seed(0); torch.set_num_threads(1); LENGTH = int(sys.argv[1])
"""
LOADING = """
SETTINGS = {"scale": 1.0}
class Rows(Dataset):
    def __init__(self):
        self.x = torch.randn(1600, 16); MADE
    def __len__(self): return len(self.x)
    def __getitem__(self, i):
        time.sleep(0.0007)  # a read from slow storage
        return FETCHED
data = Rows()
loader = DataLoader(data, batch_size=16, shuffle=True)
model = nn.Linear(16, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
step = 0
for epoch in range(LENGTH):
    rows = []
    for x in loader:
        optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
        step += 1; rows.append(x)
        EACH_STEP
print(torch.cat(rows).std().item(), len(torch.cat(rows)[:, 0].unique()))
"""
RESTARTING = """
class Rows(Dataset):
    shift = 0.0
    def __init__(self): self.x, self.pool = torch.randn(128, 16), np.arange(128)
    def __len__(self): return 128
    def __getitem__(self, i): return FETCHED
def connect(worker): time.sleep(0.1)  # to a store of files
data = Rows()
loader = DataLoader(data, batch_size=16, num_workers=1, worker_init_fn=connect)
model = nn.Linear(16, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for epoch in range(LENGTH):
    EACH_EPOCH
    for x in loader:
        optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
        time.sleep(0.002)  # a report to a slow logger
print(x.abs().mean().item())
"""
TABLE = """
x = torch.randn(20000, 8); data = TensorDataset(x, x.sum(1, keepdim=True))
batches = DataLoader(data, batch_size=500, shuffle=True)
model = nn.Linear(8, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(LENGTH):
    for x, y in batches:
        optimizer.zero_grad(); loss = (model(x) - y).square().mean(); loss.backward()
        optimizer.step()
    EACH_EPOCH
print(RESULT)
"""
SAMPLING = """
loader = DataLoader(torch.randn(100008, 8), batch_size=16, shuffle=True, drop_last=DROPS)
model = nn.Sequential(nn.Linear(8, 64), LAYER, nn.Linear(64, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
for step in range(LENGTH * 1600):
    x = next(iter(loader))
    optimizer.zero_grad(); LOSS.backward(); optimizer.step()
print(step)
"""
PICTURES = """
model = nn.Sequential(
    nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 3, groups=32), nn.MaxPool2d(2)
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01); x = torch.randn(16, 3, 48, 48)
for step in range(LENGTH * 20):
    optimizer.zero_grad(); loss = model(x).square().mean(); loss.backward(); optimizer.step()
    EACH_STEP
print(loss.item())
"""
TIDYING = """
import resource
class Node:
    def __init__(self): self.data = DATA; self.parent = PARENT
model = nn.Linear(16, 16); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(LENGTH * 25):
    node = Node()
    optimizer.zero_grad(); model(torch.ones(4, 16)).square().mean().backward(); optimizer.step()
    gc.collect()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
EVALUATING = """
model = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(30)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01); x = torch.randn(4, 8)
def score(rows):
    loss = model(rows).square().mean()
    return loss
for step in range(LENGTH * 50):
    optimizer.zero_grad(); model[0](x).square().mean().backward(); optimizer.step()
    scores = [score(rows).item() for rows in DataLoader(x)]
    EACH_STEP
AT_THE_END
print(score(x).item())
"""
UPDATING = """
model = MODEL
optimizer = OPTIMIZER
for step in range(LENGTH * 10):
    optimizer.zero_grad(); loss = model(INPUT).square().mean(); loss.backward()
    EACH_STEP
    optimizer.step()
AT_THE_END
print(loss.item())
"""
_ADAM = {"MODEL": "nn.Linear(1500, 1500)", "INPUT": "torch.ones(1, 1500)"}
_ADAM["OPTIMIZER"] = "torch.optim.Adam(model.parameters(), lr=1e-6)"
_WORDS = {"MODEL": "nn.Embedding(100000, 32)", "INPUT": "torch.arange(64)"}
_WORDS["OPTIMIZER"] = "torch.optim.SGD(model.parameters(), lr=0.1)"
_PLAIN = "model(x).square().mean()"
_FLAT = "if step % 70 == 69: model{}.{}(16, -1)"

CASES: dict[str, tuple[str, str, dict[str, str], dict[str, str] | None]] = {
    "a generator of its own": (
        *("num_workers", LOADING),
        {
            "MADE": "self.dice = np.random.default_rng(0)",
            "FETCHED": "self.x[0] + self.dice.normal()",
        },
        {"FETCHED": "self.x[i] + np.random.normal()"},
    ),
    "an iterator that is shared": (
        *("num_workers", LOADING),
        {"MADE": "self.next = itertools.count()", "FETCHED": "self.x[next(self.next) % 1600]"},
        {"FETCHED": "self.x[i] * random.choice([-1, 1]) + torch.randn(16)"},
    ),
    "a global that is set within an epoch": (
        *("num_workers", LOADING),
        {
            "FETCHED": "self.x[i] * SETTINGS['scale']",
            "EACH_STEP": "if step == 310: SETTINGS['scale'] = 5",
        },
        {"FETCHED": "self.x[i] * SETTINGS['scale']"},
    ),
    "a class attribute from epoch 3": (
        *("persistent_workers", RESTARTING),
        {"FETCHED": "self.x[i] + self.shift", "EACH_EPOCH": "if epoch == 3: Rows.shift = 4.0"},
        {"FETCHED": "self.x[i] + self.shift", "EACH_EPOCH": "if epoch == 3: print('warm')"},
    ),
    "an array that is changed in place": (
        *("persistent_workers", RESTARTING),
        {"FETCHED": "self.x[self.pool[i]]", "EACH_EPOCH": "data.pool[-16:] = epoch % 128"},
        {"FETCHED": "self.x[self.pool[i]].flip(0) if random.random() < 0.5 else self.x[i]"},
    ),
    "the batch size is read at the end": (
        *("whole batches", TABLE),
        {"RESULT": "len(batches) * batches.batch_size"},
        {"RESULT": "len(batches.dataset)"},
    ),
    "the batch sampler is changed": (
        *("whole batches", TABLE),
        {
            "EACH_EPOCH": "if epoch == 2: batches.batch_sampler.batch_size = 1000",
            "RESULT": "len(x)",
        },
        {
            "EACH_EPOCH": "if epoch == 2: optimizer.param_groups[0]['lr'] = 0.001",
            "RESULT": "len(x)",
        },
    ),
    "a reshape by the batch size": (
        *("one iterator", SAMPLING),
        {"DROPS": "False", "LAYER": "nn.ReLU()", "LOSS": "model(x).view(16).sum().square()"},
        {"DROPS": "True", "LAYER": "nn.ReLU()", "LOSS": "model(x).view(16).sum().square()"},
    ),
    "a batch that is split in two": (
        *("one iterator", SAMPLING),
        {"DROPS": "False", "LAYER": "nn.Dropout()", "LOSS": "(model(x[:8]) * model(x[8:])).mean()"},
        {"DROPS": "False", "LAYER": "nn.Dropout()", "LOSS": _PLAIN},
    ),
    "a view on a rare step": (
        *("channels_last", PICTURES),
        {"EACH_STEP": _FLAT.format("(x)", "view")},
        {"EACH_STEP": _FLAT.format("(x)", "reshape")},
    ),
    "a view when the loss is low": (
        *("channels_last", PICTURES),
        {"EACH_STEP": "if loss.item() < 0.02: model[0].weight.view(32, -1)"},
        None,
    ),
    "an array in a cycle": (
        *("gc.collect", TIDYING),
        {"DATA": "np.ones(1 << 20)", "PARENT": "self"},
        {"DATA": "np.ones(1 << 20)", "PARENT": "None"},
    ),
    "a cycle from step 50": (
        *("gc.collect", TIDYING),
        {"DATA": "torch.ones(1 << 21)", "PARENT": "self if step >= 50 else None"},
        None,
    ),
    "the same function trains at the end": (
        *("no_grad", EVALUATING),
        {"AT_THE_END": "for _ in range(20): score(x).backward(); optimizer.step()"},
        None,
    ),
    "the same function trains on rare steps": (
        *("no_grad", EVALUATING),
        {"EACH_STEP": "if step % 5000 == 199: score(x).backward(); optimizer.step()"},
        None,
    ),
    "complex weights are added later": (
        *("fused", UPDATING),
        _ADAM
        | {
            "AT_THE_END": "z = torch.ones(2, dtype=torch.cfloat, requires_grad=True); "
            "optimizer.add_param_group({'params': [z]}); z.abs().sum().backward(); optimizer.step()"
        },
        _ADAM,
    ),
    "foreach is turned on later": (
        *("fused", UPDATING),
        _ADAM
        | {
            "AT_THE_END": "type(optimizer)(model.parameters(), **optimizer.defaults | {'foreach': True})"
        },
        None,
    ),
    "clipping on rare steps": (
        *("sparse", UPDATING),
        _WORDS
        | {"EACH_STEP": "if step % 5000 == 30: nn.utils.clip_grad_value_(model.parameters(), 1)"},
        _WORDS,
    ),
    "Adam at the end": (
        *("sparse", UPDATING),
        _WORDS | {"AT_THE_END": "torch.optim.Adam(model.parameters()).step()"},
        None,
    ),
}


def script(name: str, is_a_twin: bool) -> str:
    _, source, hazard, twin = CASES[name]
    parts = dict.fromkeys(("MADE", "EACH_STEP", "EACH_EPOCH", "AT_THE_END"), "pass")
    for part, code in (parts | ((twin or {}) if is_a_twin else hazard)).items():
        source = source.replace(part, code)
    return _OPENING + source
