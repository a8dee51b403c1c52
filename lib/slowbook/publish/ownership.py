"""Tell slowbook's own pages from other files in the folder of reports."""

import re
from pathlib import Path

from slowbook.errors import BadInput

_HEAD_BYTES = 2000
_OUR_TITLE = re.compile(rb"<title>(slowbook reports|[^<]* \xc2\xb7 slowbook)</title>")


def require_own_page(page: Path) -> None:
    """Raise BadInput if this file exists and slowbook did not write it."""
    if page.is_file():
        with open(page, "rb") as file:
            if _OUR_TITLE.search(file.read(_HEAD_BYTES)):
                return
    if page.exists() or page.is_symlink():
        raise BadInput(
            f"{page} was not written by slowbook, so it is left as it is. Name another folder "
            f"for the reports, as in --reports {page.parent / 'slowbook'}."
        )
