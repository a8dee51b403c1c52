"""Work in the loop that does not feed the update: logging, metrics, copies, tidying up."""

import re

from slowbook.diagnose.analysis import thresholds
from slowbook.diagnose.analysis.account import MODEL
from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.timeline import BUILDING

TIDYING = r"gc\.collect|empty_cache"
_REMEDIES = {
    TIDYING: "call it seldom or never, and watch the job's memory",
    r"deepcopy|state_dict|clone": "copy only when the copy is needed, or into tensors that exist",
    r"savefig|plt\.|matplotlib|histogram|add_image": "draw it once an epoch, not in every step",
    r"sklearn|torchmetrics|score|accuracy": "gather the predictions, and compute it once an epoch",
}


class Bookkeeping(Cause):
    kind = "bookkeeping"
    least_share = 0.1

    def weigh(self, measured: Measurements) -> Found | None:
        account = measured.account
        by_statement = account.shares_by(lambda place: place.loop_line or place.within, "other")
        heavy = [
            at for at, share in by_statement.items() if share >= thresholds.LEAST_STATEMENT_SHARE
        ]
        if not heavy:
            return None
        lines = account.shares_by(lambda p: p.loop_line == heavy[0] and p.location, "other")
        where = next(iter(lines), None) or None
        told = account.within(where, "other")
        source = f"{measured.source(where)} {told}"
        remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, source))
        remedy = next(remedies, "do it every hundred steps or so, or in another thread")
        feeds = "the update" if measured.recording.timeline.trains else "the model"
        what = f"work that does not feed {feeds}"
        evidence = f"Nothing that {feeds} needs comes from that work."
        if account.leading_part(where, "other") == BUILDING:
            what, evidence = "building a model in the loop", "Its layers are made there again."
            told, remedy = "", "make it once, before the loop"
        elif account.share_of(lambda place: place.location == where and place.phase in MODEL):
            # Within a library, nothing shows which of its work the update needs.
            what = "a library's own work around the model"
            evidence = "It is not the model's own computing. Whether it is needed was not checked."
            remedy = "look in the report's call tree for work that a setting can switch off"
            if (rate := measured.rate_of("other")) and rate.value < thresholds.USUAL_LOG_STEPS:
                where, remedy = rate.where or where, f"raise {rate.name} from {rate.value}"
        called = f" The loop reaches it from {heavy[0]}." if heavy[0] not in (where, *lines) else ""
        return Found(
            self.kind,
            sum(by_statement[statement] for statement in heavy),
            where,
            what,
            f"{evidence}{told}{called}",
            remedy,
        )
