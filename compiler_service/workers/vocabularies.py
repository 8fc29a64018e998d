"""Sends a vocabulary to a worker only once. It is a megabyte or so, and would cost more to send than most jobs to run.

The pool and the worker each keep a list of the last few, and change it alike, so a place in it names one at both ends.
"""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from compiler_service.compile.jobs import VOCABULARIES, CompileJob


class PackedJob(NamedTuple):
    """A job as it is sent. With a `place`, its vocabulary is left out, and is the one at that place in the list."""

    job: CompileJob
    place: int | None = None


class SentVocabularies:
    """The last vocabularies that one worker was sent. Each job that is packed must be unpacked, and in that order."""

    def __init__(self) -> None:
        self._recent: deque[bytes] = deque(maxlen=VOCABULARIES)

    def pack(self, job: CompileJob) -> PackedJob:
        if job.vocabulary is None:
            return PackedJob(job)
        if job.vocabulary in self._recent:
            return PackedJob(replace(job, vocabulary=None), self._recent.index(job.vocabulary))
        self._recent.append(job.vocabulary)
        return PackedJob(job)

    def unpack(self, packed: PackedJob) -> CompileJob:
        job, place = packed
        if place is not None:
            return replace(job, vocabulary=self._recent[place])
        if job.vocabulary is not None:
            self._recent.append(job.vocabulary)
        return job
