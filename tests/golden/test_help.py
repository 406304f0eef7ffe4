"""Each command's help."""

import click
import pytest
from click.testing import CliRunner

from gputally.cli import main
from tests.golden.comparing import expect


def command_lines(command, words=("gputally",)):
    yield words
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from command_lines(command.get_command(context, name), (*words, name))


@pytest.mark.parametrize("words", list(command_lines(main)), ids="-".join)
def test_help(words):
    result = CliRunner().invoke(main, [*words[1:], "--help"], prog_name=words[0], terminal_width=78)
    assert result.exit_code == 0
    expect(f"help-{'-'.join(words)}.txt", result.stdout)
