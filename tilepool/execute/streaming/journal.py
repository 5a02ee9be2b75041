"""The record from which a stream resumes.

It is a NumPy archive that is replaced as a whole, so it is never half written. Its entry `header`
is JSON, and the others are the bytes of what the current pass has summed so far.
"""

import dataclasses
import json
import os
import secrets
import time
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilepool.execute.streaming.destination import Destination, Landmark
from tilepool.execute.streaming.team import Team
from tilepool.stores.casts import as_bytes

FORMAT = 1
_REST_AFTER_SAVING = 4  # Times as long as the saving took.
_START_AGAIN = "To start again, delete the journal."


@dataclasses.dataclass
class Progress:
    """All is done up to and including `tile`, which is a panel's number and a place in the grid."""

    passes: int = 0
    tile: tuple[int, ...] = ()
    finished: bool = False
    sums: Sequence[np.ndarray] = ()


class Journal:
    """Without a `path`, it records nothing.

    Args:
        identity: A digest of each thing that must stay the same, by its name in an error.
    """

    def __init__(
        self,
        path: Path | None,
        identity: Mapping[str, str],
        outs: Sequence[Destination],
        team: Team,
    ) -> None:
        self.path, self._identity, self._outs = path, identity, outs
        self.found, self._rests_until = Progress(), 0.0
        if path is None:
            return
        is_there = path.exists() and (path.is_dir() or path.stat().st_size)
        header, sums = _load(path) if is_there else ({}, [])
        # The journals of several processes hold only together.
        self._run = header.get("run", "")
        if team.agrees_on(self._run) and self._run:
            self._resume(header, sums)
        else:
            self._run = team.first(secrets.token_bytes(8)).hex()
            path.parent.mkdir(parents=True, exist_ok=True)
            self.save(self.found)

    def _resume(self, header: dict[str, Any], sums: list[np.ndarray]) -> None:
        for name, digest in self._identity.items():
            if header["identity"].get(name, digest) != digest:
                raise ValueError(
                    f"The journal {self.path} is of a stream that differs in {name}.\n"
                    f"Run it as before, or give resume= another path. {_START_AGAIN}"
                )
        for out, landmarks in zip(self._outs, header["landmarks"], strict=True):
            out.landmarks = {kind: Landmark(*fields) for kind, fields in landmarks.items()}
            if not all(map(out.still_has, out.landmarks.values())):
                raise ValueError(
                    f"{out.name} no longer holds what the journal {self.path} says was written."
                    f"\nOpen the same array again, without overwriting it. {_START_AGAIN}"
                )
        self.found = Progress(header["passes"], tuple(header["tile"]), header["finished"], sums)

    def save_if_rested(self, progress: Progress) -> None:
        if time.monotonic() >= self._rests_until:
            self.save(progress)

    def save(self, progress: Progress) -> None:
        if self.path is None:
            return
        start = time.monotonic()
        for out in self._outs:
            out.backing.flush()
        header = {
            "format": FORMAT,
            "run": self._run,
            "identity": self._identity,
            "landmarks": [out.landmarks for out in self._outs],
            "passes": progress.passes,
            "tile": progress.tile,
            "finished": progress.finished,
        }
        draft = self.path.with_name(self.path.name + ".draft")
        with draft.open("wb") as file:
            np.savez(file, *map(as_bytes, progress.sums), header=json.dumps(header).encode())
        os.replace(draft, self.path)
        self._rests_until = (now := time.monotonic()) + _REST_AFTER_SAVING * (now - start)


def _load(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            header = json.loads(archive["header"].item())
            sums = [archive[f"arr_{i}"] for i in range(len(archive) - 1)]
            version = header["format"]
    except (IsADirectoryError, zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        raise ValueError(
            f"resume={str(path)!r} exists, and is not the journal of a stream.\n"
            "Give the path of a file that does not exist yet."
        ) from error
    if version != FORMAT:
        raise ValueError(
            f"The journal {path} has format {version}, and this tilepool reads format {FORMAT}.\n"
            f"Resume with the tilepool that wrote it. {_START_AGAIN}"
        )
    return header, sums
