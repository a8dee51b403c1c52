"""Make pages usable in JupyterLab's HTML viewer, where no link to another file can work.

The viewer shows a page from a blob: address, for which browsers send no Referer, and a relative
link drops the XSRF token of the <base> that the viewer adds. The server wants one or the other,
and answers 403. That <base> lets the style sheet show something else in a link's place.
"""

import html
import re
from pathlib import Path
from urllib.parse import unquote

from bs4 import BeautifulSoup

EMBEDDED_BYTES = 1_500_000  # of reports in one index


def name_link_targets(page: BeautifulSoup) -> None:
    """After each link, add plain text that names the linked file, for JupyterLab's HTML viewer.

    Links to other files do not work in that viewer, so it shows this text instead.
    """
    for link in page.select("a[href]:not(.has-copy, .contents a, [download])"):
        target = unquote(str(link["href"]).partition("#")[0]).removeprefix("./")
        text = page.new_tag("span", attrs={"class": "in-viewer"})
        text.string = link.get_text() + (f" ({target})" if target else "")
        link.insert_after(text)


class EmbeddedReports:
    """A callable that returns the top of a report's HTML, to embed in the index page.

    It returns None for a report that cannot be read, or would pass the index's size limit.
    """

    def __init__(self, reports_dir: Path) -> None:
        self._reports_dir, self._bytes_left = reports_dir, EMBEDDED_BYTES

    def __call__(self, link: str) -> str | None:
        try:
            content = (self._reports_dir / unquote(link)).read_bytes()
        except OSError:
            return None
        first_screen, has_more, _ = content.partition(b'<nav aria-label="Contents"')
        if has_more:
            rest = f"<p><b>For the rest, open {html.escape(unquote(link))}.</b></p></body></html>"
            content = first_screen + rest.encode()
        if len(content) > self._bytes_left:
            return None
        self._bytes_left -= len(content)
        # Pages of earlier versions do not hide their own links.
        text = re.sub(r"<a\s[^>]*>", "<a>", content.decode(errors="replace"))
        return text.replace("<head>", '<head><base target="_self">', 1)
