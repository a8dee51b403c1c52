"""Jobs with two ranks, on gloo. Shares come from a fake clock."""

import socket
import textwrap
from pathlib import Path

import psutil
import pytest

from slowbook import Arm, BadInput, Diagnosis, WorkloadError, compare, trace
from slowbook.book.session import active
from slowbook.measure import targets
from support import findings, slowbook

TORCHRUN = "torchrun --nproc-per-node 2 --master-port 29511 job.py"
OPENING = """\
import os, torch
from torch import distributed
distributed.init_process_group("gloo")
rank = distributed.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4){})
optimizer = torch.optim.SGD(model.parameters(), 0.01)
"""
STEP = "optimizer.zero_grad(); model(torch.rand(2, 4)).sum().backward(); optimizer.step()"
SPAWNING = f"""\
import sys, torch
from torch import distributed
def work(rank, port):
    distributed.init_process_group("gloo", f"tcp://localhost:{{port}}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(5):
        {STEP}
    distributed.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, (sys.argv[2],), 2, start_method=sys.argv[1])
"""
LIGHTNING = """\
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(30, 4), batch_size=3))
"""


def job(body, options=""):
    Path("job.py").write_text(OPENING.format(options) + textwrap.dedent(body).replace("STEP", STEP))


def survivors():
    found = psutil.Process().children(recursive=True)
    return [each for each in found if each.status() != "zombie" and "rank" in each.cmdline()]


@pytest.mark.parametrize(
    "text, launcher, module, arguments",
    [
        ("torchrun --nproc_per_node=2 job.py -m a.py", "torch.distributed.run", None, "-m a.py"),
        ("torchrun --nnodes 1 -m job -v", "torch.distributed.run", "job", "-v"),
        ("python -m torch.distributed.launch job.py", "torch.distributed.launch", None, ""),
        ("accelerate launch --multi_gpu job.py 1", "accelerate.commands.launch", None, "1"),
    ],
)
def test_a_launch_is_read(text, launcher, module, arguments):
    job("")
    found = targets.locate(text)
    assert (found.launcher[0], found.module, found.arguments) == (
        launcher,
        module,
        arguments.split(),
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("torchrun --nnodes=2 --node-rank 0 job.py", "Run one node of it.*--standalone"),
        ("accelerate launch --num_machines 4 job.py", "Run one node"),
        ("mpirun -n 2 python job.py", "mpirun.*torchrun"),
        ("torchrun --nproc-per-node 2", "with a Python file"),
        ("other/bin/torchrun job.py", "--python other/bin/python"),
    ],
)
def test_a_launch_that_cannot_be_followed_is_refused_at_once(text, message):
    job("")
    with pytest.raises(BadInput, match=message):
        targets.locate(text)


def test_a_world_larger_than_this_node_is_refused(open_run):
    Path("job.py").write_text(SPAWNING.replace("world_size=2", "world_size=4"))
    open_run()
    with pytest.raises(BadInput, match="Run one node"):
        trace(Arm("job.py fork 1"), steps=2)


@pytest.mark.parametrize("level", ["copy-on-write", "landlock", "python"])
@pytest.mark.matrix
def test_every_rank_is_sandboxed_and_a_short_job_starts_again(open_run, level):
    job(
        """
        if os.path.exists(f"snapshot-{rank}.pt"):
            raise SystemExit  # as one that resumes at its end would
        open(f"kept-{rank}", "w").write("overwritten")
        for _ in range(4):
            STEP
        torch.save(model.state_dict(), f"snapshot-{rank}.pt")
        distributed.destroy_process_group()
        """
    )
    for rank in range(2):
        Path(f"kept-{rank}").write_text("mine")
    open_run()
    result = trace(Arm(TORCHRUN, env={"SLOWBOOK_GUARD": level}), steps=10)
    assert len(result.steps) == 10 and result.counted()[0].ranks == 2 and not survivors()
    assert [path.read_text() for path in Path().glob("kept-*")] == ["mine", "mine"]
    assert not list(Path().glob("snapshot*"))


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.slow
def test_spawned_arms_are_interleaved_on_ports_of_their_own(open_run, method):
    Path("job.py").write_text(SPAWNING)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        open_run({"quick": True})
        arm = Arm(f"job.py {method} {taken.getsockname()[1]}", "first")
        result = compare(arm, arm.but("second"), steps=8, warmup=1)
    assert {(trial.ranks, trial.steps) for trial in result.counted()} == {(2, 8)}
    assert any(trial.method == "turns" for trial in result.experiment.trials) and not survivors()


@pytest.mark.slow
def test_lightning_starts_its_own_ranks_and_their_samples_add_up(open_run):
    pytest.importorskip("lightning")
    Path("job.py").write_text(LIGHTNING)
    open_run()
    assert trace(Arm("job.py"), steps=7).steps["size"].tolist() == [6] * 7


def test_accelerate_may_launch_one_process(open_run):
    pytest.importorskip("accelerate")
    source = OPENING.format("").replace("torch.nn.parallel.DistributedDataParallel", "")
    source = "\n".join(line for line in source.splitlines() if "distributed." not in line)
    Path("job.py").write_text(f"{source}\nwhile True: {STEP}")
    open_run()
    assert len(trace(Arm("accelerate launch --cpu job.py"), steps=3).steps) == 3


def test_processes_that_only_prepare_the_data_are_no_ranks(open_run):
    Path("job.py").write_text(
        "import torch\ndef prepare(number): pass\nif __name__ == '__main__':\n"
        "    torch.multiprocessing.spawn(prepare, nprocs=2)\n    model = torch.nn.Linear(4, 4)\n"
        f"    optimizer = torch.optim.SGD(model.parameters(), 0.01)\n    while True: {STEP}"
    )
    open_run()
    assert trace(Arm("job.py"), steps=3).counted()[0].ranks == 1


@pytest.mark.parametrize(
    "fault, message",
    [
        ("raise KeyError('no such row')", r"failed on rank 1(.|\n)*line 10(.|\n)*no such row"),
        ("__import__('ctypes').string_at(0)", r"lost rank 1(.|\n)*job.py\", line 10"),
        ("__import__('time').sleep(999)", r"Rank 0 was at(.|\n)*line 11(.|\n)*Rank 1.*\n.*line 10"),
    ],
)
@pytest.mark.matrix
def test_a_rank_that_fails_ends_the_rest_with_its_traceback(open_run, fault, message):
    job(f"\nfor number in range(99):\n    if rank == 1 and number == 3:\n        {fault}\n    STEP")
    open_run()
    active()[0].bench.patience_seconds = 25
    with pytest.raises(WorkloadError, match=message):
        trace(Arm(TORCHRUN), steps=10)
    assert not survivors()


@pytest.mark.parametrize("extra", [0.02, 0.0])
def test_a_straggler_is_the_rank_that_waits_least(open_run, fake_clock, extra):
    job(
        f"""
        import clock
        while True:
            clock.spend(0.016)
            clock.spend({extra} * rank)
            clock.meet()
            STEP
        """
    )
    open_run()
    profiled = Diagnosis(Arm(TORCHRUN)).examine(seconds=2)
    named = [cause for cause in profiled.causes if cause["kind"] == "straggler"]
    assert [(c["rank"], c["where"]) for c in named] == [(1, "job.py:11 <module>")] * bool(extra)
    for account, waiting in zip(profiled.facts["ranks"], [extra / (0.02 + extra), 0], strict=True):
        shares = {row["phase"]: row["share"] for row in account["time"]}
        assert shares["waiting"] == pytest.approx(waiting, abs=0.03)
        assert shares["communication"] == pytest.approx(0.004 / (0.02 + extra), abs=0.03)
        assert sum(shares.values()) == pytest.approx(1)


def test_ranks_that_take_turns_at_being_late_have_no_straggler(open_run, fake_clock):
    job(
        """
        import clock
        for number in range(99999):
            clock.spend(0.04 if number % 2 == rank else 0.01)
            clock.meet()
            STEP
        """
    )
    open_run()
    profiled = Diagnosis(Arm(TORCHRUN)).examine(seconds=2)
    assert not {"straggler", "compute"} & {cause["kind"] for cause in profiled.causes}
    waits = [each["waiting"] for each in profiled.facts["ranks"]]
    assert waits == pytest.approx([15 / 44] * 2, abs=0.04)


@pytest.mark.slow
def test_needless_syncs_are_switched_on_all_ranks_checked_and_patched(fake_clock):
    job(
        """
        import clock
        def costly(state, bucket):
            def finish(gradients):
                distributed.all_reduce(gradients.div_(2))
                done = torch.futures.Future()
                done.set_result(gradients)
                return done
            torch.autograd.Variable._execution_engine.queue_callback(lambda: clock.spend(0.02))
            return finish(bucket.buffer())
        model.register_comm_hook(None, costly)
        while True:
            for number in range(3):
                clock.spend(0.01)
                loss = model(torch.rand(2, 4)).sum()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
        options=", find_unused_parameters=True",
    )
    done = slowbook("diagnose", TORCHRUN, "--json", "--device", "cpu")
    (finding,) = findings(done)
    assert finding["causes"][0]["kind"] == "communication", done.stderr
    assert "model.no_sync()" in finding["causes"][0]["evidence"] and not finding["patch"]
    assert "Rank 1" in Path(finding["report"]).read_text()


@pytest.mark.slow
def test_rank_straggler_runs_by_name():
    (finding,) = findings(slowbook("run", "rank_straggler", "--quick", "--json", "--device", "cpu"))
    assert {"reported", "fix"} <= {row["role"] for row in finding["comparisons"]}, finding["error"]
    assert "no difference was found in the first 4 steps" in finding["answers"][0]["answer"]
