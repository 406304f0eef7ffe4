import re

import msgspec
import pytest

from gputally.cli.commands import explain, top
from gputally.cli.views.survey import Result
from gputally.model.snapshot import SnapshotReply
from tests.views.grafana import ROOT


@pytest.mark.parametrize("document", [SnapshotReply, Result])
def test_every_json_field_is_documented(document):
    records = msgspec.json.schema(document)["$defs"].values()
    fields = {name for each in records for name in each["properties"]}
    assert fields <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text()))


def test_every_flag_is_documented():
    named = set(re.findall(r"(?<![-\w])--?[a-zA-Z][-a-z]*", (ROOT / "docs/top.md").read_text()))
    for parameter in (*top.command.params, *explain.command.params[1:]):
        assert named & set(parameter.opts), parameter.opts
