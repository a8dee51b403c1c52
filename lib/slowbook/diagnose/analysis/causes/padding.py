"""Much of each batch is filler, which the model computes on like the rest."""

from slowbook.diagnose.analysis.cause import Cause, Found
from slowbook.diagnose.analysis.measurements import Measurements
from slowbook.diagnose.evidence import LEAST_TRIMMABLE


class Padding(Cause):
    kind = "padding"
    see_also = ("wasted_padding",)
    explains = ("small_operators", "unused_work")

    def weigh(self, measured: Measurements) -> Found | None:
        if not (evidence := measured.evidence.padding):
            return None
        width, mean_length, longest, where = evidence[:4]
        remedy = "pad each batch only to its own longest row"
        if 1 - longest / width < LEAST_TRIMMABLE:
            remedy = "put rows of like length in one batch, or pack several into one row"
        return Found(
            self.kind,
            (1 - mean_length / width)
            * evidence.part
            * measured.account.share("forward", "backward"),
            where or measured.made_at,
            "computing on padding",
            f"Rows are {mean_length:.0f} long on average, and a batch's longest is {longest:.0f}, "
            f"but they are padded to {width:.0f}. The share takes the model's time to grow in "
            "step with that width.",
            remedy,
            pattern="nn.utils.rnn.pad_sequence(rows, batch_first=True), as each batch is made",
        )
