"""A stream from start to end: the checks before any work, the passes, and the clearing up."""

import contextlib
import dataclasses
import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tilepool.execute.job import Buffer, Job
from tilepool.execute.streaming.destination import Destination, Landmark
from tilepool.execute.streaming.executor import BetweenStores
from tilepool.execute.streaming.identity import digest, identity, where_known
from tilepool.execute.streaming.journal import Journal, Progress
from tilepool.execute.streaming.mask import Mask
from tilepool.execute.streaming.pipeline import Crew, Skip
from tilepool.execute.streaming.schedule import Schedule, schedule
from tilepool.execute.streaming.scratch import Scratch
from tilepool.execute.streaming.survey import Survey
from tilepool.execute.streaming.team import Team
from tilepool.stores.casts import from_bytes
from tilepool.stores.source import Source

_SHARE_STORED_IN_MEMORY = 0.25  # Of the room for buffers.


class TooLittleRoom(Exception):
    """The blocks of the outputs take more than the room for buffers."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


@dataclasses.dataclass(frozen=True)
class Settings:
    """Those of a stream that its job does not show.

    Attributes:
        room: Bytes for the buffers on the host. Unless it `is_strict`, speed may come first.
        described: Whatever else must stay the same for the stream to be resumed.
    """

    mask: Mask | None
    skip: Skip | None
    has_aux: bool
    room: float
    is_strict: bool
    scratch: Path | None
    resume: Path | None
    progress: bool
    crew: Crew
    team: Team
    described: object


class Session:
    def __init__(
        self, job: Job, sources: Sequence[Source], outs: Sequence[Destination], settings: Settings
    ) -> None:
        self._job, self._sources, self._outs, self._settings = job, sources, outs, settings
        self._team, self._resume = settings.team, settings.resume
        for out in outs if self._team.size > 1 else ():
            if out.result.dims and not out.backing.paths:
                raise ValueError(
                    f"The processes share this stream, but {out.name} is in the memory of each, "
                    "and would get only a part.\nMake it a Zarr array, as the other outputs are."
                )
        self._survey = Survey(
            job,
            sources,
            settings.mask,
            bool(settings.skip),
            sums_need_all=not settings.has_aux,
            on_cpu=settings.crew.on_cpu,
        )
        self._stored = self._survey.most_stored(keeping_whole_reads=bool(self._resume))
        is_small = self._stored <= _SHARE_STORED_IN_MEMORY * settings.room
        self._on_disk = bool(self._resume or (self._stored and self._team.size > 1) or not is_small)
        self._schedules = self._scheduled(settings.room - (0 if self._on_disk else self._stored))

    def _scheduled(self, room: float) -> list[Schedule]:
        is_strict, passes = self._settings.is_strict, self._survey.passes
        schedules = [schedule(p, self._outs, self._team, room, is_strict) for p in passes]
        own = max((schedule.nbytes for schedule in schedules), default=0)
        if (needed := int(self._team.gathered(np.array(own)).max())) > room and is_strict:
            raise TooLittleRoom(needed)
        return schedules

    def run(self) -> list[Buffer]:
        """Write the outputs, and return the leaves of the aux."""
        journal, scratch = self._journal(), self._scratch()
        if self._team.all(journal.found.finished):
            types = (result.type for result in self._job.results[len(self._outs) :])
            pairs = zip(journal.found.sums, types, strict=True)
            aux = [from_bytes(saved, t.shape, t.dtype) for saved, t in pairs]
        else:
            with self._cleared_unless_resumable(scratch):
                aux = self._run_passes(journal, scratch)
        if scratch:
            scratch.remove()
        return aux

    def _journal(self) -> Journal:
        settings, team, path = self._settings, self._team, self._resume
        if not path and team.size == 1:
            return Journal(None, {}, self._outs, team)
        own = identity(self._survey, self._sources, self._outs, (settings.described, team.size))
        for name, value in own.items():
            if not team.agrees_on(value):
                raise ValueError(
                    f"The processes write to one array, but their stream differs in {name}.\n"
                    "Call stream alike in all of them, or give each its own out."
                )
        if path:
            own |= where_known(self._sources)
            own["its order of tiles"] = digest([s.panels for s in self._schedules])
            path = path.with_name(f"{path.name}.{team.number}") if team.number else path
        return Journal(path, own, self._outs, team)

    def _scratch(self) -> Scratch | None:
        given, journal = self._settings.scratch, self._resume
        if not self._on_disk:
            return None
        if journal:  # A later run must find it again.
            name = digest(os.path.realpath(journal) if given else journal.name)[:16]
            return Scratch((given or journal.parent) / f"tilepool-{name}")
        name = self._team.first(secrets.token_bytes(8)).hex()
        return Scratch((given or Path(tempfile.gettempdir())) / f"tilepool-{name}")

    @contextlib.contextmanager
    def _cleared_unless_resumable(self, scratch: Scratch | None) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if scratch and not self._resume:
                scratch.remove()
            raise

    def _require_scratch(self, scratch: Scratch) -> None:
        if self._team.number == 0:
            scratch.folder.mkdir(0o700, parents=True, exist_ok=True)
        self._team.wait()
        if self._stored and not self._team.all(scratch.folder.exists()):
            raise ValueError(
                f"The processes must exchange stored values, but not all see {scratch.folder}.\n"
                "Give scratch= a folder on a disk that they share."
            )
        scratch.require_room(self._stored)
        self._team.wait()

    def _run_passes(self, journal: Journal, scratch: Scratch | None) -> list[Buffer]:
        settings, survey, schedules = self._settings, self._survey, self._schedules
        if scratch:
            self._require_scratch(scratch)
        tiles = sum(own.count(p.runs) for own, p in zip(schedules, survey.passes, strict=True))
        with _progress_bar(tiles, settings.progress) as advance:
            executor = BetweenStores(
                survey=survey,
                schedules=schedules,
                outs=self._outs,
                skip=settings.skip,
                crew=settings.crew,
                team=self._team,
                journal=journal,
                scratch=scratch,
                advance=advance,
            )
            values = self._job.run(executor, self._sources)
        self._require_one_array()
        self._write_what_is_whole(values)
        aux = values[len(self._outs) :]
        journal.save(Progress(len(schedules), finished=True, sums=aux))
        self._team.wait()
        return aux

    def _require_one_array(self) -> None:
        """One path may lead to a different disk on each host, and a wrapper to any part of it."""
        for out in self._outs if self._team.size > 1 else ():
            marks = map(Landmark.unpacked, self._team.gathered(out.best_landmark().packed()))
            if not self._team.all(all(map(out.still_has, marks))):
                raise ValueError(
                    f"The processes shared the work, but {out.name} lacks what another wrote, so "
                    "it is not one array.\nPass distributed=False, so that each writes its own."
                )

    def _write_what_is_whole(self, values: Sequence[Buffer]) -> None:
        """Each process fills its own memory, and the first one the files."""
        for out, value in zip(self._outs, values, strict=False):
            if value is not out and not (self._team.number and out.backing.paths):
                out.write_whole(value)


@contextlib.contextmanager
def _progress_bar(tiles: int, shown: bool) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda tiles: None
        return
    # Imported late, because in a notebook without widgets the import warns.
    from tqdm.auto import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # Its watchdog thread would outlive the stream.

    with Bar(total=tiles, unit="tile") as bar:
        yield bar.update
