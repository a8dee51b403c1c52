"""One trial: obeys slowbook's commands, and reports a failure in the user's own terms."""

import faulthandler
import os
import signal
import sys
import traceback
from typing import Any, Optional

from . import calls, checksums, devices, facts, operators, workload
from .channel import Channel, Message
from .loop import Loop
from .settings import BadSetting

_CROWDED = ("out of memory", "can't allocate memory", "_alloc_failed", "busy or unavailable")


class Trial:
    device: devices.Device
    loop: Loop

    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def probe(self, device: str) -> Message:
        found = devices.survey(device)
        if found["device"]:
            found["facts"] = facts.describe(devices.connect(found["device"]))
        return found

    def build(self, device: str, path: str, function: str, settings: Message, seed: int) -> Message:
        self.device = devices.connect(device)
        batches, step, size = workload.build(path, function, device, settings, seed)
        self.loop = Loop(batches, step, size, self.device, self._heartbeat)
        # Building may have queued work, which must not run into another arm's turn.
        self.device.synchronize()
        return {}

    def run(self, warmup: Optional[Message] = None, timed: Optional[Message] = None) -> Message:
        # Back to back: a pause between the two would let a loader stock up for free.
        return {
            "warmup": self.loop.window(watch=True, **warmup) if warmup else None,
            "timed": self.loop.window(**timed) if timed else None,
        }

    def profile(self, steps: int) -> Message:
        with operators.profiled(self.device, steps) as reply:
            self.loop.window(steps)
        return reply

    def calls(self, steps: int) -> Message:
        with calls.recorded(self.device, steps) as reply:
            self.loop.window(steps)
        return reply

    def checksums(self, steps: int) -> Message:
        return {"checksums": checksums.collect(self.loop, steps)}

    def finish(self) -> Message:
        return {
            "facts": facts.describe(self.device),
            "usage": dict(facts.usage(), **self.device.usage()),
            "background": self.loop.background,
            "epoch_steps": self.loop.epoch_steps(),
        }

    def _heartbeat(self) -> None:
        self.channel.send({"alive": True})


def serve(channel: Channel) -> bool:
    """Return True after an orderly finish, False if slowbook went away."""
    faulthandler.enable(file=2)
    faulthandler.register(signal.SIGUSR1, file=2)  # slowbook asks where a hang is
    trial, pid = Trial(channel), os.getpid()
    for request in iter(channel.receive, None):
        command = request.pop("do")
        try:
            reply = getattr(trial, command)(**request)
        except BaseException as error:
            if os.getpid() != pid:  # a fork made by the workload must not answer for it
                raise
            reply = _failure(error)
        channel.send(reply)
        if command == "finish":
            # Dropping the loop lets a DataLoader stop its workers and remove its files.
            del trial.loop
            sys.stdout.flush()
            return True
    return False


def _failure(error: BaseException) -> Message:
    if isinstance(error, (workload.Misuse, BadSetting)):
        return {"error": str(error), "crowded": False, "bad_input": isinstance(error, BadSetting)}
    frames: Any = error.__traceback__
    ours = os.path.dirname(os.path.abspath(__file__))
    while frames and (frames.tb_frame.f_code.co_filename.startswith((ours, "<frozen importlib"))):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, SystemExit):
        text += "\nA workload must not exit. Move that call under `if __name__ == '__main__':`."
    crowded = isinstance(error, MemoryError) or any(s in str(error).lower() for s in _CROWDED)
    return {"error": text, "crowded": crowded}
