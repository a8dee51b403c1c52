import pytest

from slowbook.records import codec
from slowbook.records.steps import Amount
from slowbook.worker.commands import RunSteps
from slowbook.worker.process.failures import Misuse
from slowbook.worker.process.job import JobSpec, Target
from support import Loop


class Epochs:
    """Takes 5 s to start an epoch, 1 s to fetch a batch and 2 s to step, on its own clock."""

    now = 0.0

    def __iter__(self):
        self.now += 5
        for batch in range(3):
            self.now += 1
            yield batch

    def step(self, batch):
        self.now += 2
        return {"batch": batch, "tensor": object()}

    def loop(self):
        return Loop(self, self.step, lambda: self.now)


def test_an_epochs_restart_counts_as_waiting():
    window = Epochs().loop().window(5)
    assert window.wait_seconds == [6, 1, 1, 6, 1]
    assert window.step_seconds == [2] * 5
    assert list(window.epoch) == [0, 0, 0, 1, 1]
    assert window.seconds == 25


def test_windows_go_on_where_the_last_ended_and_keep_only_plain_signals():
    loop = Epochs().loop()
    assert loop.windows(Amount(2), Amount(2))[1].signals == [{"batch": 2}, {"batch": 0}]
    assert loop.recorder.epoch_steps() == 3


def test_a_timed_window_runs_until_its_time_is_up():
    assert len(Epochs().loop().window(1, 12).start) == 3


def test_a_job_that_may_send_gets_no_further_than_it_would_by_itself(monkeypatch):
    epochs = Epochs()
    monkeypatch.setattr("time.monotonic", lambda: epochs.now)
    monkeypatch.setattr("time.sleep", lambda wait: setattr(epochs, "now", epochs.now + wait))
    loop, ends = epochs.loop(), []
    loop.recorder.own_pace, loop.recorder.keeps_pace = 50.0, True
    loop.recorder.events.after_step.append(lambda count: ends.append(epochs.now))
    loop.windows(Amount(1), Amount(1, 200), Amount(2))
    assert len(ends) == 7 and all(end >= 50 * before for before, end in enumerate(ends))


@pytest.mark.parametrize(("batches", "message"), [([], "empty"), (iter([1]), "iterated again")])
def test_batches_that_run_out_are_explained(batches, message):
    with pytest.raises(Misuse, match=message):
        Loop(batches, print, float).window(3)


def test_records_arrive_as_their_own_classes_and_settings_as_they_were():
    command = RunSteps(None, Amount(3))
    sent = JobSpec(Target("a.py", "build"), "cpu", {"a": {"b": [1]}}, 0, {}, [], 1.0, command)
    received = codec.decode(codec.encode(sent))
    assert received.settings == sent.settings
    assert (type(received.target), vars(received.target)) == (Target, vars(sent.target))
    assert (type(received.planned), received.planned.timed.steps) == (RunSteps, 3)
