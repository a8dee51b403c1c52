"""The location of a line of code, in a file or in a notebook cell."""

import os
import re
from typing import NamedTuple

CELL = "#cell-"  # separates a notebook's path from the number of a cell
KERNEL = "kernel.ipynb"  # stands for a running notebook, whose cells go by the [n] on screen


class Location(NamedTuple):
    path: str  # in full
    line: int
    function: str
    in_library: bool = False

    def __str__(self) -> str:
        """Return the location as text, such as `train.py:42 forward`."""
        name, _, cell = os.path.basename(self.path).partition(CELL)
        if name == KERNEL:
            return "[{}]:{} {}".format(cell, self.line, self.function)
        place = "{}:{} {}".format(name, self.line, self.function)
        if cell:
            return "{} (cell {})".format(place, cell)
        return place + " (library)" if self.in_library else place

    @property
    def short(self) -> str:
        """The file and line without the function, as in `train.py:42`."""
        return str(self).replace(" " + self.function, "", 1)


def with_cell_numbers(traceback: str) -> str:
    """Replace our temporary file's name in a traceback with the notebook's cell numbers."""
    traceback = re.sub(r'File "[^"]*/{}{}(\d+)"'.format(KERNEL, CELL), r"Cell [\1]", traceback)
    return re.sub(r"\S*/{}{}(\d+)".format(KERNEL, CELL), r"cell [\1]", traceback)
