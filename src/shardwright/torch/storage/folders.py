"""A folder that all ranks write into, and that takes effect only once all have succeeded."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shardwright.core.errors import InputError
from shardwright.core.files import flush, writing
from shardwright.formats.training_checkpoint import uncommitted_saves
from shardwright.torch.runtime.ranks import Ranks


@contextmanager
def staging(path: Path, ranks: Ranks) -> Iterator[tuple[Path, str]]:
    """Yields an empty folder, and a token that no other save has. It is `path` or will be renamed to it afterwards.

    So `path` never exists without a complete save in it, and a script can resume whenever it does.
    """
    with ranks.connected():
        token, existed = ranks.share((secrets.token_hex(8), path.exists()))[0]
    root = path if existed else path.with_name(f".{path.name[:100]}.partial")
    work = root / f"save-{token}"
    with ranks.all_or_none(), writing(path):
        if ranks.rank == 0:
            for leftover in uncommitted_saves(root) if existed else [root]:
                shutil.rmtree(leftover, ignore_errors=True)
            work.mkdir(parents=True)
    try:
        with ranks.all_or_none():
            if not work.is_dir():
                raise InputError(f"Rank {ranks.rank} cannot see {work}. Every rank needs the same file system there.")
        yield work, token
    except BaseException:
        if ranks.rank == 0 and (work in uncommitted_saves(root) or not work.exists()):
            shutil.rmtree(work if existed else root, ignore_errors=True)
        raise
    with ranks.all_or_none(), writing(path):
        if ranks.rank == 0 and not existed:
            root.rename(path)
            flush(path.parent)
