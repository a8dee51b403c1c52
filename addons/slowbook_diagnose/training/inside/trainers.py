"""Shorten the epochs of Lightning and the Hugging Face Trainer, by their own settings."""

import math
from typing import Any

from slowbook.worker import patching
from slowbook_diagnose.scripts.inside import hooks
from slowbook_diagnose.training.inside.dry_run import STEPS_AN_EPOCH, Shortener


class Trainers:
    """Shortens the epochs of Lightning and the Hugging Face Trainer, for a dry run."""

    def __init__(self, shortener: Shortener) -> None:
        self._shortener = shortener
        self._epochs_left = self._epoch_steps = 0  # of the Hugging Face Trainer, if it is shortened
        patching.wrap(hooks.LIGHTNING_FIT_BEGUN, self._shorten_lightning)
        patching.wrap(hooks.LIGHTNING_EVALUATES, self._evaluate_with_lightning)
        patching.wrap(hooks.TRAINER_TOLD, self._on_trainer_event)

    def _note_plan(self, steps: float, validations: float, checkpoints: float) -> None:
        """Record how many steps, validations and checkpoints the trainer would have run."""
        planned = self._shortener.planned
        counts = {"steps": steps, "validations": validations, "checkpoints": checkpoints}
        for name, count in counts.items():
            planned[name] = planned.get(name, 0) + int(count)
        self._shortener.cuts.append((self._shortener.recorder.count + STEPS_AN_EPOCH, 0))

    def _shorten_lightning(self, begin: Any, loop: Any) -> None:
        """Start Lightning's fit loop, and limit each epoch to a few batches."""
        begin(loop)
        trainer = loop.trainer
        accumulated, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        if not STEPS_AN_EPOCH * accumulated < batches < math.inf:
            return
        epoch_steps = math.ceil(batches / accumulated)
        steps = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        if (trainer.max_epochs or -1) > 0:
            steps = min(steps, (trainer.max_epochs - trainer.current_epoch) * epoch_steps)
        if steps == math.inf:  # it runs until it is stopped, so count 1,000 epochs
            steps = 1000 * epoch_steps
        epochs = steps / epoch_steps
        every = (trainer.val_check_batch or math.inf) * (trainer.check_val_every_n_epoch or 1)
        validations = epochs * batches / every if trainer.enable_validation else 0
        self._note_plan(
            steps, validations, (validations or epochs) if trainer.checkpoint_callback else 0
        )
        loop.max_epochs = trainer.current_epoch + math.ceil(epochs)
        loop.max_batches = trainer.limit_train_batches = STEPS_AN_EPOCH * accumulated
        if validations >= 1:
            trainer.val_check_batch = loop.max_batches

    def _evaluate_with_lightning(self, evaluate: Any, loop: Any) -> Any:
        """Run Lightning's evaluation loop, and let the dry run read its batch limit meanwhile."""
        self._shortener.evaluation_loop = loop
        try:
            return evaluate(loop)
        finally:
            self._shortener.evaluation_loop = None

    def _on_trainer_event(
        self, tell: Any, handler: Any, event: str, args: Any, state: Any, control: Any, **rest: Any
    ) -> Any:
        """Pass on a Hugging Face Trainer's event, and end each epoch after a few steps."""
        control = tell(handler, event, args, state, control, **rest)
        if event == "on_train_begin":
            self._shorten_trainer(handler, args, state)
        elif event == "on_step_end" and self._epochs_left:
            self._epoch_steps += 1
            if self._epoch_steps == STEPS_AN_EPOCH:
                self._epochs_left, self._epoch_steps = self._epochs_left - 1, 0
                validates = self._shortener.planned["validations"] > 0
                control.should_epoch_stop = True
                control.should_training_stop |= not self._epochs_left
                control.should_evaluate |= args.eval_strategy == "steps" and validates
                control.should_save |= args.save_strategy == "steps"
        return control

    def _shorten_trainer(self, handler: Any, args: Any, state: Any) -> None:
        """Record how many steps a Hugging Face Trainer plans, and start shortening its epochs."""
        steps = state.max_steps - state.global_step
        try:
            epoch_steps = math.ceil(
                len(handler.train_dataloader) / args.gradient_accumulation_steps
            )
        except TypeError:  # a stream
            epoch_steps = steps
        self._epochs_left = self._epoch_steps = 0
        if min(steps, epoch_steps) <= STEPS_AN_EPOCH:
            return
        self._epochs_left = math.ceil(steps / epoch_steps)

        def count(strategy: Any, every: int) -> int:
            """Return how often a Trainer's strategy evaluates or saves in the whole run."""
            by_strategy = {"steps": math.ceil(steps / (every or steps)), "epoch": self._epochs_left}
            return by_strategy.get(strategy.value, 0)

        validations = count(args.eval_strategy, state.eval_steps)
        self._note_plan(steps, validations, count(args.save_strategy, state.save_steps))
