"""Shorten Lightning and the Hugging Face Trainer, whose loops are their own, by their settings."""

import functools
import math
from typing import Any, Dict, Optional

from ....records.rehearsal import CHECKPOINT, VALIDATION, Repeat
from ....worker import hooks, patching, stacks
from .ledger import NUMBERS, ROWS, STEPS, Ledger
from .loaders import Loaders, Pass
from .loops import FIRST_EVALUATIONS

EPOCHS = 3


class Fit:
    """One training by a trainer, as its settings have it before they are changed."""

    def __init__(self, ledger: Ledger, steps: float, epoch_steps: float, accumulated: int) -> None:
        self.first, self.steps, self.epoch_steps = ledger.number, steps, epoch_steps
        self.accumulated, self.epochs_run, self.epoch_began = accumulated, 0, ledger.steps_run
        self.batches = math.inf  # in a shortened epoch
        self.counts: Dict[str, float] = {}  # of its validations and checkpoints


class Trainers:
    def __init__(self, ledger: Ledger, loaders: Loaders, asked: Any) -> None:
        self._ledger, self._asked, self._epoch_steps = ledger, asked, asked.turns + 1
        self.fit: Optional[Fit] = None
        self.planned: Dict[str, int] = {}
        self._evaluating: Any = None  # the trainer, or its loop
        self._before_a_batch: Any = None
        self._counters = {
            k: functools.partial(ledger.tally.__getitem__, k) for k in (VALIDATION, CHECKPOINT)
        }
        loaders.shorten = self._shorten
        patching.wrap(hooks.LIGHTNING_FIT_BEGUN, self._lightning_begins)
        patching.wrap(hooks.TRAINER_TOLD, self._trainer_is_told)
        patching.wrap(hooks.LIGHTNING_EPOCH_ENDED, self._lightning_ends_an_epoch)
        patching.wrap(hooks.LIGHTNING_FIT_ENDED, self._lightning_ends)
        patching.wrap(hooks.TRAINER_EVALUATES, self._evaluating_with)
        patching.wrap(hooks.TRAINER_SAVES, self._saving)

    def _begin(self, fit: Fit, validations: float, checkpoints: float) -> Optional[Fit]:
        """Return it, unless it is short enough as it is."""
        counts = {"steps": fit.steps, "validations": validations, "checkpoints": checkpoints}
        for name, count in counts.items():
            self.planned[name] = self.planned.get(name, 0) + (int(count) if count < math.inf else 0)
        if fit.steps <= EPOCHS * self._epoch_steps:
            return None
        self.fit, fit.counts = fit, {VALIDATION: validations, CHECKPOINT: checkpoints}
        if fit.epoch_steps > self._epoch_steps:
            fit.batches = self._epoch_steps * fit.accumulated
        self._ledger.has_seen_every_turn = False
        return fit

    def _end_epoch(self, fit: Fit) -> None:
        ledger = self._ledger
        fit.epochs_run, fit.epoch_began = fit.epochs_run + 1, ledger.steps_run
        ledger.counts["epochs"] += 1
        reached = min(fit.epochs_run * fit.epoch_steps, fit.steps)
        if reached < math.inf:
            ledger.tally[STEPS] = max(ledger.number, fit.first + reached)

    def _end(self) -> None:
        fit, ledger, self.fit = self.fit, self._ledger, None
        if fit:
            ledger.is_endless |= fit.steps == math.inf
            ledger.tally[STEPS] = fit.first + fit.steps if fit.steps < math.inf else ledger.number
            for kind, count in fit.counts.items():
                ledger.tally[kind] += count if count < math.inf else 0

    def _lightning_begins(self, begin: Any, loop: Any) -> None:
        begin(loop)
        trainer = loop.trainer
        accumulated, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        epoch_steps = math.ceil(batches / accumulated) if batches < math.inf else math.inf
        steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        if (trainer.max_epochs or -1) > 0:
            steps = min(steps, (trainer.max_epochs - trainer.current_epoch) * epoch_steps)
        epochs = steps / epoch_steps if epoch_steps < math.inf else 0  # of a stream, none is known
        every = (trainer.val_check_batch or math.inf) * (trainer.check_val_every_n_epoch or 1)
        validates = trainer.enable_validation and every < math.inf
        validations = (
            (epochs * batches if epochs else steps * accumulated) / every if validates else 0
        )
        saves = (validations or epochs) if trainer.checkpoint_callback else 0
        fit = self._begin(Fit(self._ledger, steps, epoch_steps, accumulated), validations, saves)
        if fit:
            loop.max_epochs = trainer.current_epoch + math.ceil(min(epochs or EPOCHS, EPOCHS))
            if fit.batches < math.inf:
                loop.max_batches = trainer.limit_train_batches = fit.batches
            if validations >= 1 or not epochs:
                trainer.val_check_batch, trainer.check_val_every_n_epoch = loop.max_batches, 1

    def _lightning_ends_an_epoch(self, end: Any, loop: Any) -> None:
        end(loop)
        if self.fit:
            self._end_epoch(self.fit)

    def _lightning_ends(self, end: Any, loop: Any) -> None:
        self._end()
        end(loop)

    def _trainer_is_told(
        self, tell: Any, handler: Any, event: str, args: Any, state: Any, control: Any, **rest: Any
    ) -> Any:
        control, fit = tell(handler, event, args, state, control, **rest), self.fit
        if event == "on_train_begin":
            self._trainer_begins(handler, args, state)
        elif fit and event == "on_step_end":
            if self._ledger.steps_run - fit.epoch_began >= min(self._epoch_steps, fit.epoch_steps):
                control.should_epoch_stop = True
                control.should_evaluate |= (
                    args.eval_strategy == "steps" and fit.counts[VALIDATION] >= 1
                )
                control.should_save |= args.save_strategy == "steps"
        elif fit and event == "on_epoch_end":
            self._end_epoch(fit)
            is_over = self._ledger.number - fit.first >= fit.steps
            control.should_training_stop |= fit.epochs_run >= EPOCHS or is_over
        elif event == "on_train_end":
            self._end()
        return control

    def _trainer_begins(self, handler: Any, args: Any, state: Any) -> None:
        accumulated, steps = args.gradient_accumulation_steps, state.max_steps - state.global_step
        try:
            epoch_steps = math.ceil(len(handler.train_dataloader) / accumulated)
        except TypeError:  # a stream
            epoch_steps = steps
        validations, saves = (
            {
                "steps": math.ceil(steps / (each or steps)),
                "epoch": math.ceil(steps / epoch_steps),
            }.get(how.value, 0)
            for how, each in (
                (args.eval_strategy, state.eval_steps),
                (args.save_strategy, state.save_steps),
            )
        )
        self._begin(Fit(self._ledger, steps, epoch_steps, accumulated), validations, saves)

    def _evaluating_with(self, evaluate: Any, owner: Any, *arguments: Any, **options: Any) -> Any:
        if self._evaluating or not self._ledger.steps_run:
            return evaluate(owner, *arguments, **options)
        count = self._counters[VALIDATION] if self.fit else None
        timing = self._ledger.spent_on(VALIDATION, stacks.caller(), True, count)
        with timing, patching.replaced(self, "_evaluating", owner):
            return evaluate(owner, *arguments, **options)

    def _saving(self, save: Any, *arguments: Any, **options: Any) -> Any:
        count = self._counters[CHECKPOINT] if self.fit else None
        with self._ledger.spent_on(CHECKPOINT, stacks.caller(), True, count):
            return save(*arguments, **options)

    def _shorten(self, source: Pass) -> None:
        use, ledger = source.use, self._ledger
        if not self._evaluating:
            if self.fit and source.given + 1 == self.fit.batches:
                use.move(use.batches or 0)
            return
        now = ledger.clock(), ledger.tally[ROWS], ledger.tally[NUMBERS]
        before, self._before_a_batch = self._before_a_batch, now
        if source.given != FIRST_EVALUATIONS or not (self._asked.cuts_evaluations and use.batches):
            return
        # Lightning may be told to stop sooner.
        batches = min(
            use.batches, max(getattr(self._evaluating, "max_batches", None) or [math.inf])
        )
        skipped = int(batches) - FIRST_EVALUATIONS - (batches == use.batches)
        if skipped > 0:
            use.position, ledger.cut_evaluations = use.batches - (batches == use.batches), True
            ledger.move(
                {ROWS: skipped * (now[1] - before[1]), NUMBERS: skipped * (now[2] - before[2])}
            )
            ledger.repeats.append(Repeat(before[0], now[0], skipped))
