"""The manual keeps up with the product."""

import re

import msgspec
import pytest

from gputally.cli.commands import doctor, explain, report, serve, sharing, top
from gputally.fleet.overview import Overview
from gputally.model.snapshot import SnapshotReply
from tests.views.grafana import ROOT


@pytest.mark.parametrize("document", [SnapshotReply, Overview])
def test_every_json_field_is_documented(document):
    records = msgspec.json.schema(document)["$defs"].values()
    fields = {name for each in records for name in each["properties"]}
    assert fields <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))


@pytest.mark.parametrize(
    ("commands", "pages"),
    [
        ([serve.command], ["configuration"]),
        ([top.command, explain.command], ["top"]),
        ([report.command], ["chargeback"]),
        (sharing.command.commands.values(), ["sharing", "chargeback"]),
        ([doctor.command], ["troubleshooting", "configuration", "chargeback"]),
    ],
)
def test_every_flag_is_documented(commands, pages):
    text = " ".join((ROOT / f"docs/{each}.md").read_text() for each in pages)
    named = set(re.findall(r"(?<![-\w])--?[a-zA-Z][-a-z]*", text))
    flags = (each for command in commands for each in command.params if each.opts[0][0] == "-")
    assert [each.opts for each in flags if not named & set(each.opts)] == []


def test_every_link_leads_somewhere():
    def anchors(path):
        titles = re.findall("^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^-\w]", "", each.lower().replace(" ", "-")) for each in titles}

    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
