"""Writing a command's result to a file."""

import os
from pathlib import Path

from gputally.files import InputError


def write_whole(path: Path, text: str) -> None:
    """The file gets all of the text, or stays as it was."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            path.write_bytes(text.encode())
            return
        target = path.resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}")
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
        raise InputError(
            f"cannot write {path}: {error.strerror}; check the path and disk"
        ) from error
