"""Never in the patch: batches for inference on single samples, and a trainer's rates."""

from slowbook_diagnose.fixes.candidate import Candidate, Causes
from slowbook_diagnose.fixes.inside import switches
from slowbook_diagnose.profile import thresholds
from slowbook_diagnose.profile.inside.evidence import BATCHED, Rate
from slowbook_diagnose.profile.measurements import Measurements

RARER = 4  # times, for evaluation


def propose(measured: Measurements, causes: Causes) -> list[Candidate]:
    found = [_rarer(measured, rate) for rate in measured.evidence.rates]
    return [*filter(None, found), *_batching(measured)]


def _rarer(measured: Measurements, rate: Rate) -> Candidate | None:
    logs = rate.phase == "other"
    value = thresholds.USUAL_LOG_STEPS if logs else RARER * rate.value
    share = measured.account.share(rate.phase)
    if value <= rate.value or not share:
        return None
    return Candidate(
        f"{rate.name}={value}",
        share,
        f"Set it at {rate.where}." if rate.where else "",
        switches.Rarer(rate.name, value),
        mends=("bookkeeping" if logs else "validation",),
        changes="behaviour",
        instead_of=f"how often it {'logs' if logs else 'evaluates'}",
        cycles=1 if logs else RARER,
    )


def _batching(measured: Measurements) -> list[Candidate]:
    share, rounds = measured.account.share("forward"), measured.evidence.batching
    return [
        Candidate(
            f"batches of {BATCHED}",
            share,
            f"That is the model's own call on {BATCHED} copies of one input. Real ones that differ "
            "in length need padding, and gain less.",
            changes="behaviour",
            instead_of="the loop, which only you can write",
            ratios=[1 - share * (1 - ratio) for ratio in rounds],
        )
    ] * bool(rounds)
