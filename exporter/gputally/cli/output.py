"""Writing a command's result to a file."""

import os
from collections.abc import Iterable
from pathlib import Path

from gputally.errors import FileError, InputError
from gputally.files import is_present


def check_output_file(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuses a path that is of no use, or is one of `inputs`, before any long work is done."""
    if not (is_present(path) or is_present(path.parent)):
        raise InputError(f"--output-file: the directory of {path} does not exist")
    if os.path.realpath(path) in map(os.path.realpath, filter(None, inputs)):
        raise InputError(f"--output-file would overwrite {path}")


def write_whole(path: Path, text: str) -> None:
    """Writes all of the text, or leaves the file as it was."""
    try:
        if is_present(path) and not path.is_file():  # such as /dev/stdout
            path.write_bytes(text.encode())
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name[:32]}.{os.getpid()}")  # a name has 255 bytes
        try:
            with draft.open("xb") as file:
                if target.exists():
                    draft.chmod(target.stat().st_mode)
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        message = f"cannot write {path}: {error.strerror}"
        raise FileError(message, "check the path and disk") from error
