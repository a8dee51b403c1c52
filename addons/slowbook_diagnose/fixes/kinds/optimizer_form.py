"""Use the fused or foreach form of the same optimizer."""

import functools

from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.fixes.patching import Unwritable
from slowbook_diagnose.fixes.patching.patch import Patch
from slowbook_diagnose.fixes.precondition import Precondition
from slowbook_diagnose.fixes.proposal import Causes, Proposal
from slowbook_diagnose.profile.inside.evidence import FasterForm
from slowbook_diagnose.profile.measurements import Measurements

RISK = "if later code gives that optimizer weights or settings that this form does not support"
USUAL_SAVING = 0.4  # of the update. It is tried even if a few calls on copies showed less


def propose(measured: Measurements, causes: Causes) -> list[Proposal]:
    """Propose `fused=True` or `foreach=True` for the optimizer, if it has such a faster form."""
    form = measured.evidence.optimizer
    if not form:
        return []
    # The phase also holds clipping and zero_grad, which have lines of their own.
    by_line = measured.breakdown.shares_by(lambda place: place.location, "optimizer")
    return [
        Proposal(
            f"{form.name} with {form.option}=True",
            max(by_line.values(), default=0) * max(1 - form.time_ratio, USUAL_SAVING),
            f"Give {form.option}=True to the {form.name} that {form.made_at} makes.",
            switches.OptimizerOption(form.name, form.option),
            functools.partial(write, form),
            causes=("optimizer",),
            changes="rounding",
            preconditions=(Precondition(RISK, "add_param_group|^defaults$"),),
        )
    ]


def write(form: FasterForm, patch: Patch) -> None:
    """Set `fused` or `foreach` wherever the optimizer is configured."""
    name, made_at, option, _, held_as = form
    configured = [
        setting.flag.replace("_target_=", option)
        for setting in patch.origins.options
        if setting.name == "_target_" and setting.value == f"torch.optim.{name}"
    ]
    if len(configured) == 1:  # Hydra makes it
        patch.flags.append(f"++{configured[0]}=True")
    elif "TrainingArguments" in patch.origins.settings and not patch.calls(made_at, name):
        if (name, option) != ("AdamW", "fused"):
            raise Unwritable("the Trainer has no name for that form")
        patch.set_for_trainer("TrainingArguments", "optim", "adamw_torch", "adamw_torch_fused")
    elif made_at and patch.has_run(made_at):  # making it again would lose its state
        source, statement, owner = patch.assignment([made_at])
        forms = "fused=True, foreach=False" if option == "fused" else "foreach=True"
        group = patch.unused_name(source, "group")
        setting = f"for {group} in {owner}.param_groups:\n    {group}.update({forms})"
        moving = f"{owner}.load_state_dict({owner}.state_dict())  # moves its counts of steps"
        source.add_after(statement, f"{setting}\n{moving}" if option == "fused" else setting)
    elif made_at and held_as and not patch.calls(made_at, name):  # a library makes it
        source, statement, owner = patch.assignment([made_at])
        if held_as.partition(".")[0] != owner:
            raise Unwritable("a library makes it, only once the training has begun")
        setting = f"{source.module.default_indent}group[{source.quoted(option)}] = True"
        source.add_after(statement, f"for group in {held_as}.param_groups:\n{setting}")
    else:
        call, other = patch.call(made_at, name), {"fused": "foreach", "foreach": "fused"}[option]
        call.set(option, False, True)
        if call.code(other) not in (None, "None", "False"):
            call.write(other, "False")
