"""One printable page, which loads nothing and runs no script."""

from importlib import resources

import jinja2

from gputally import __version__
from gputally.chargeback.bill import Bill
from gputally.chargeback.formats import words
from gputally.chargeback.formats.charts import Charts


def render(bill: Bill) -> str:
    folder = resources.files("gputally.chargeback.formats")
    template = jinja2.Template(
        (folder / "page.html").read_text("utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    page: str = template.render(
        bill=bill,
        charts=Charts(bill),
        words=words,
        style=(folder / "page.css").read_text("utf-8"),
        version=__version__,
    )
    return page
