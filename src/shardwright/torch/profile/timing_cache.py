"""Timings that outlast the process: a small file each, so that several processes can share the folder."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from shardwright.core.errors import InputError
from shardwright.core.files import cache_folder, read_json, validate, write_text


class Timings:
    """`setting` is whatever all the times depend on. A file that cannot be read or written only costs time."""

    def __init__(self, setting: object) -> None:
        self.setting = setting
        self.folder = cache_folder("timings")

    def load(self, key: object) -> list[float] | None:
        with suppress(InputError):
            path = self._path(key)
            times_s = validate(list[float], read_json(path), str(path))
            if len(times_s) == 3 and all(0 <= time_s < float("inf") for time_s in times_s):
                return times_s
        return None

    def store(self, key: object, times_s: list[float]) -> None:
        with suppress(OSError, InputError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_text(self._path(key), json.dumps(times_s))

    def _path(self, key: object) -> Path:
        return self.folder / f"{hashlib.sha256(repr((self.setting, key)).encode()).hexdigest()[:32]}.json"
