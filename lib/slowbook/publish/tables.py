"""Prepare tables for a narrow screen, where the style sheet shows a wide one as cards."""

import copy

from bs4 import BeautifulSoup, Tag

# The characters that fit across a 390 px screen, and those lost to each gap between columns.
PHONE_CHARACTERS = 40
GAP_CHARACTERS = 2
PHONE_COLUMNS = 3


def label_wide(page: BeautifulSoup) -> None:
    """Mark each table that is too wide for a phone, and give its cells their columns' names."""
    for table in page.select("table:not(.index, .facts, .machines)"):
        head = _by_column(table.select(":scope > thead > tr"))
        body = _by_column(table.select(":scope > tbody > tr, :scope > tr"))
        if not _is_wide(head + body):
            continue
        table["class"] = " ".join([*filter(None, table.get_attribute_list("class")), "cards"])
        for row in body:
            for place, cell in enumerate(row):
                names = (above[place].get_text(" ", True) for above in head if place < len(above))
                if label := ", ".join(dict.fromkeys(filter(None, names))):
                    cell["data-heading"] = label


def _by_column(rows: list[Tag]) -> list[list[Tag]]:
    """Expand an HTML table's rows into a grid with one cell for each row and column.

    A cell that spans rows is copied into each of them, which changes the table in place.
    """
    grid: list[list[Tag]] = []
    carried: dict[int, tuple[Tag, int]] = {}  # by column: a cell, and how many rows it has left
    for row in rows:
        row_cells = list(row.select(":scope > th, :scope > td"))
        cells: list[Tag] = []
        while row_cells or len(cells) in carried:
            if len(cells) in carried:
                above, left = carried.pop(len(cells))
                cell = copy.copy(above)
            else:
                cell = row_cells.pop(0)
                left = _span(cell, "rowspan")
                del cell["rowspan"]
            row.append(cell)
            if left > 1:
                carried[len(cells)] = cell, left - 1
            cells += [cell] * _span(cell, "colspan")
        grid.append(cells)
    return grid


def _span(cell: Tag, name: str) -> int:
    """Return an HTML table cell's rowspan or colspan, as a number from 1 to 1000."""
    text = str(cell.get(name, ""))
    return min(max(int(text), 1), 1000) if text.isdecimal() else 1  # the limits are a browser's


def _is_wide(grid: list[list[Tag]]) -> bool:
    """Say whether a table is too wide for a phone's screen."""
    longest: dict[int, int] = {}
    for row in grid:
        for place, cell in enumerate(row):
            longest[place] = max(longest.get(place, 0), 0, *map(len, cell.get_text(" ").split()))
    least = sum(longest.values()) + GAP_CHARACTERS * len(longest)
    return len(longest) > PHONE_COLUMNS or least > PHONE_CHARACTERS
