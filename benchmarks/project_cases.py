"""The public projects of real_projects.py: their commands, generated data and known edits."""

from typing import NamedTuple

Edits = tuple[tuple[str, str, str], ...]  # a file, a text in it, and what replaces that


class Project(NamedTuple):
    repository: str  # empty for one that is installed, and run by a script of ours
    folder: str
    command: str
    script: str = ""
    data: str = ""  # code that writes it. It is given the folder of clones
    to_run: Edits = ()  # that it needs with today's libraries, or with no GPU
    environment: dict[str, str] = {}
    # The known edits, where they keep the training; and the steps to warm up and to time them on.
    known: Edits = ()
    flags: str = ""
    variables: dict[str, str] = {}
    steps: tuple[int, int] = (5, 20)


DIGITS = """
import pathlib, struct, numpy
folder = pathlib.Path("{}/MNIST/raw")
folder.mkdir(parents=True)
for name, count in (("train", 60000), ("t10k", 10000)):
    random = numpy.random.default_rng(count)
    pixels = random.integers(256, size=(count, 784), dtype="uint8") * (random.random((count, 784)) < 0.2)
    (folder / f"{{name}}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, count, 28, 28) + pixels.tobytes())
    labels = random.integers(10, size=count, dtype="uint8")
    (folder / f"{{name}}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, count) + labels.tobytes())
"""
TEXT = """
import json, pathlib, sys
source = pathlib.Path(sys.argv[1], "examples/word_language_model/data/wikitext-2")
lines = [line for line in (source / "valid.txt").read_text().splitlines() if len(line) > 200]
def write(name, rows):
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text("\\n".join(map(json.dumps, rows)))
"""
WORDS = (
    TEXT
    + """
pathlib.Path("data/wikitext-2/train.txt").write_text((source / "test.txt").read_text())
for name in ("valid", "test"):
    pathlib.Path(f"data/wikitext-2/{name}.txt").write_text("\\n".join(lines[:100]))
"""
)
PAIRS = (
    TEXT
    + """
short = [" ".join(line.split()[n : n + 12]) for line in lines for n in (0, 12, 24, 36)]
for split, count in (("train", 1600), ("validation", 300), ("test", 300)):
    rows = [dict(sentence1=short[n], sentence2=short[-n], score=n % 11 / 10) for n in range(count)]
    write(f"sentence-transformers/stsb/{split}.jsonl", rows)
"""
)
GRAPH = """
import pathlib, torch
from torch_geometric.data import Data, InMemoryDataset
torch.manual_seed(0)
folder = pathlib.Path("../data/Planetoid/Cora")
(folder / "raw").mkdir(parents=True), (folder / "processed").mkdir()
for name in ("x", "tx", "allx", "y", "ty", "ally", "graph", "test.index"):
    (folder / f"raw/ind.cora.{name}").touch()
node = torch.arange(2708)
masks = dict(train_mask=node < 140, val_mask=(node >= 140) & (node < 640), test_mask=node >= 1708)
graph = Data((torch.rand(2708, 1433) < 0.013).float(), torch.randint(2708, (2, 10556)), y=node % 7, **masks)
InMemoryDataset.save([graph], str(folder / "processed/data.pt"))
"""
BOXES = """
import pathlib
from PIL import Image
for split, count in (("train", 128), ("val", 16)):
    for kind in ("images", "labels"):
        pathlib.Path("boxes", kind, split).mkdir(parents=True)
    for n in range(count):
        Image.effect_noise((320, 240), 50).convert("RGB").save(f"boxes/images/{split}/{n}.jpg")
        pathlib.Path(f"boxes/labels/{split}/{n}.txt").write_text(f"{n % 2} 0.5 0.5 0.{2 + n % 5} 0.3")
pathlib.Path("boxes/boxes.yaml").write_text("train: images/train\\nval: images/val\\nnames: [a, b]")
"""
PPO = """from stable_baselines3 import PPO

model = PPO("MlpPolicy", "CartPole-v1", seed=0)
model.learn(total_timesteps=200_000)
model.save("ppo_cartpole")
"""
YOLO = """from ultralytics import YOLO

model = YOLO("yolo11n.yaml")
model.train(data="boxes/boxes.yaml", epochs=30, imgsz=160, batch=8, nbs=8, plots=False)
"""
GENERATE = """import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
for number in range(500):
    prompt = tokenizer(f"Story {number} begins on a quiet street, where", return_tensors="pt")
    with torch.no_grad():
        story = model.generate(**prompt, max_new_tokens=24, do_sample=False, pad_token_id=0)
    print(tokenizer.decode(story[0]))
"""
LEAN = "import torch\ntorch.set_num_threads(1)\ntorch.distributions.Distribution.set_default_validate_args(False)\n"
SFT = "sft.py --model_name_or_path distilbert/distilgpt2 --dataset_name texts --use_peft --use_cpu --bf16 false"
SFT += " --per_device_train_batch_size 2 --max_length 64 --num_train_epochs 1 --output_dir out --report_to none"
STS = "training_stsbenchmark.py"

MOLECULES = """
import pathlib, numpy
random, folder = numpy.random.default_rng(0), pathlib.Path("../data/TU/MUTAG/raw")
folder.mkdir(parents=True)
sizes = random.integers(10, 28, 188)
starts, owner = numpy.cumsum(sizes) - sizes, numpy.repeat(numpy.arange(188), sizes)
bonds = [(s + n + 1, s + (n + 1) % size + 1) for s, size in zip(starts, sizes) for n in range(size)]
tables = dict(A=bonds + [b[::-1] for b in bonds], graph_indicator=owner + 1, graph_labels=sizes % 2)
for name, rows in (tables | dict(node_labels=random.integers(7, size=len(owner)))).items():
    numpy.savetxt(folder / f"MUTAG_{name}.txt", rows, fmt="%d", delimiter=", ")
"""
PHOTOS = """
import pathlib, numpy
from PIL import Image
random = numpy.random.default_rng(0)
for n in range(160):
    folder = pathlib.Path("photos", "ab"[n % 2])
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(256, size=(48, 64, 3), dtype="uint8")).resize((640, 480)).save(folder / f"{n}.jpg")
"""
SMALL_UNET = """
from diffusers import UNet2DModel
blocks = dict(down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2)
UNet2DModel(32, layers_per_block=1, block_out_channels=[32, 32], **blocks).save_config("unet")
"""
DIFFUSION = "train_unconditional.py --train_data_dir photos --model_config_name_or_path unet --resolution 32"
DIFFUSION += (
    " --train_batch_size 8 --num_epochs 10 --eval_batch_size 2 --ddpm_num_inference_steps 10"
)
LEARNER = """from fastai.vision.all import *

set_seed(0)
loaders = ImageDataLoaders.from_folder(
    "photos", valid_pct=0.2, seed=0, item_tfms=Resize(64), batch_tfms=aug_transforms(), bs=16
)
learner = vision_learner(loaders, resnet18, pretrained=False, metrics=accuracy)
learner.fit_one_cycle(10)
"""

PROJECTS = {
    "dqn": Project("vwxyzjn/cleanrl", "", "cleanrl/dqn.py", environment={"PYTHONPATH": "."}),
    "mutag_gin": Project("pyg-team/pytorch_geometric", "examples", "mutag_gin.py", data=MOLECULES),
    "monai": Project("Project-MONAI/tutorials", "2d_segmentation/torch", "unet_training_dict.py"),
    "diffusers": Project(
        "huggingface/diffusers",
        "examples/unconditional_image_generation",
        DIFFUSION,
        data=PHOTOS + SMALL_UNET,
    ),
    "fastai": Project("", "", "train.py", LEARNER, PHOTOS),
    "cleanrl": Project(
        "vwxyzjn/cleanrl",
        "cleanrl",
        "ppo.py",
        known=(
            ("ppo.py", "import tyro\n", f"import tyro\n{LEAN}"),
            ("ppo.py", "eps=1e-5)", "eps=1e-5, fused=True)"),
            (
                "ppo.py",
                "action logic\n            with torch.no_grad",
                "action logic\n            with torch.inference_mode",
            ),
        ),
        steps=(32, 320),
    ),
    "stable-baselines3": Project(
        "",
        "",
        "ppo.py",
        PPO,
        known=(
            ("ppo.py", "model = ", f"{LEAN}model = "),
            (
                "ppo.py",
                "seed=0",
                'seed=0, policy_kwargs={"optimizer_kwargs": {"fused": True, "eps": 1e-5}}',
            ),
        ),
        steps=(10, 640),
    ),
    "vae": Project(
        "pytorch/examples",
        "vae",
        "main.py",
        data=DIGITS.format("../data"),
        known=(
            ("main.py", "lr=1e-3)", "lr=1e-3, fused=True)"),
            (
                "main.py",
                "class VAE",
                "digits = train_loader.dataset\n"
                "digits = torch.utils.data.TensorDataset(digits.data[:, None] / 255, digits.targets)\n"
                "train_loader = torch.utils.data.DataLoader(digits, args.batch_size, shuffle=True)\nclass VAE",
            ),
        ),
        steps=(10, 200),
    ),
    "word_language_model": Project(
        "pytorch/examples",
        "word_language_model",
        "main.py",
        data=WORDS,
        variables={"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"},
        steps=(3, 15),
    ),
    "trl": Project(
        "huggingface/trl",
        "trl/scripts",
        SFT,
        data=TEXT + 'write("texts/train.jsonl", [dict(text=line) for line in lines])',
        flags="--gradient_checkpointing false",
        steps=(2, 8),
    ),
    "ultralytics": Project(
        "",
        "",
        "train.py",
        YOLO,
        BOXES,
        environment={"YOLO_OFFLINE": "true"},
        known=(
            (
                "train.py",
                "model = ",
                "import ultralytics.utils.torch_utils as own\nown.NUM_THREADS = 2\nmodel = ",
            ),
        ),
        steps=(2, 10),
    ),
    "sentence-transformers": Project(
        "UKPLab/sentence-transformers",
        "examples/sentence_transformer/training/sts",
        STS,
        data=PAIRS,
        to_run=(
            (STS, "evaluation_strategy", "eval_strategy"),
            (STS, "fp16=True", "fp16=False"),
            (STS, "warmup_ratio", "warmup_steps"),
            (STS, '"distilbert-base-uncased"', '"distilbert/distilbert-base-uncased"'),
        ),
    ),
    "pytorch_geometric": Project("pyg-team/pytorch_geometric", "examples", "gcn.py", data=GRAPH),
    "generate": Project("", "", "stories.py", GENERATE),
    "lightning-hydra-template": Project(
        "ashleve/lightning-hydra-template",
        "",
        "src/train.py",
        data=DIGITS.format("data"),
        to_run=(
            ("src/train.py", "ckpt_path=ckpt_path)", "ckpt_path=ckpt_path, weights_only=False)"),
        ),
        known=(
            (
                "src/data/mnist_datamodule.py",
                "shuffle=True,",
                "shuffle=True, persistent_workers=True,",
            ),
            ("src/train.py", "import torch\n", "import torch\ntorch.set_num_threads(1)\n"),
        ),
        flags="data.num_workers=2",
        steps=(10, 120),
    ),
}
