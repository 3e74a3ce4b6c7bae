"""The schema of a cluster file, and the job scripts generated from it."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from cellflow.executors import worker_process
from cellflow.executors.base import ExecutorPaths
from cellflow.executors.batch_system import DRIVER_ROLE, WORKER_ROLE, JobQueue, make_job_name

if TYPE_CHECKING:
    from dask_jobqueue.core import Job

_MIN_BYTES_PER_CORE = 500e6
_MAX_WALLTIME_S = 366 * 86_400
_WORKER_STARTUP_TIMEOUT_S = 900  # includes imports from a slow shared file system
_SHEBANG = "#!/usr/bin/env bash"

_NUMBER = r"(\d{1,9}(?:\.\d{1,9}|,\d{1,2})?)"  # rejects the ambiguous 1,500
_CLOCK_TIME = re.compile(r"(?:(\d{1,9})-)?(\d{1,9})(?::([0-5]\d)(?::([0-5]\d))?)?")
_DURATION = re.compile(_NUMBER + r" ?(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?)")
_SECONDS_PER_UNIT = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_MEMORY_SIZE = re.compile(_NUMBER + r" ?(?:([mgt])(i?)b?|(meg|gig|ter)(?:s|a?bytes?)?)")
_CLUSTERS_DIRECTIVE = re.compile(r"(?:^|\s)(?:--clusters?[= ]|-M) *([\w.,-]+)")


def parse_walltime(text: str) -> int:
    """Return the seconds in a wall time.

    >>> [parse_walltime(text) for text in ("04:00:00", "1-12", "90 min", "1h30m")]
    [14400, 129600, 5400, 5400]
    """
    text = text.strip().lower()
    clock = _CLOCK_TIME.fullmatch(text)
    terms = [_DURATION.fullmatch(term) for term in re.split(r"(?<=[a-z])[ ,]*(?=\d)", text)]
    # Without days or seconds, 4:00 means four minutes to Slurm and four hours to LSF.
    if clock and (clock[1] or clock[4]):
        fields = zip(clock.groups("0"), _SECONDS_PER_UNIT.values(), strict=True)
        seconds = sum(int(count) * unit_s for count, unit_s in fields)
    elif all(terms):
        seconds = round(
            sum(float(t[1].replace(",", ".")) * _SECONDS_PER_UNIT[t[2][0]] for t in terms if t)
        )
    else:
        raise ValueError('write it as HH:MM:SS or D-HH:MM:SS, or with its unit, such as "4h"')
    if not 0 < seconds <= _MAX_WALLTIME_S:
        raise ValueError("must be more than zero, and at most a year")
    return seconds


def normalize_memory_size(text: str) -> str:
    """Return a size in Dask's notation.

    >>> normalize_memory_size("16 gigs"), normalize_memory_size("16Gi")
    ('16GB', '16GiB')
    """
    if not (match := _MEMORY_SIZE.fullmatch(text.strip().lower())):
        raise ValueError('give a size with its unit, such as "16GB"')
    number, letter, binary, word = match.groups("")
    return f"{number.replace(',', '.')}{(letter or word)[0].upper()}{binary}B"


def _reject_long_dash(directive: str) -> str:
    if directive.lstrip().startswith(("\u2013", "\u2014")):
        raise ValueError("starts with a long dash; replace it with - or --")
    return directive


_AS_LIST = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Word = Annotated[str, Field(pattern=r"^[\w.,:@/+-]+$")]
Line = Annotated[str, Field(pattern=r"^[^\r\n]*$")]
Directive = Annotated[Line, AfterValidator(_reject_long_dash)]


class JobResources(BaseModel):
    """The resources that one job requests."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    memory: Annotated[str, AfterValidator(normalize_memory_size)] | None = None
    walltime: str = "04:00:00"
    queue: Word | None = None
    account: Word | None = None
    job_extra_directives: Annotated[list[Directive], _AS_LIST] = []

    @field_validator("walltime", mode="before")
    @classmethod
    def _check_walltime(cls, value: Any) -> str:
        # TOML parses an unquoted 04:00:00 as a time of day, whose string form is the same.
        parse_walltime(str(value))
        return str(value).strip()

    @property
    def walltime_s(self) -> int:
        return parse_walltime(self.walltime)


class ClusterFile(JobResources):
    """The keys are described in docs/clusters.md."""

    system: Literal["slurm", "pbs", "sge", "lsf"]
    cores: int = Field(4, ge=1, le=1024)
    max_jobs: int = Field(10, ge=1, le=10_000)
    job_script_prologue: Annotated[list[str], _AS_LIST] = []
    job_directives_skip: Annotated[list[str], _AS_LIST] = []
    resource_spec: Line | None = None
    python: str = sys.executable
    host: Word | None = None
    interface: Word | None = None
    driver: JobResources = JobResources()

    @field_validator("system", mode="before")
    @classmethod
    def _normalize_system(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        from dask.utils import parse_bytes

        if parse_bytes(self.job_memory) < _MIN_BYTES_PER_CORE * self.cores:
            raise ValueError(
                f"memory must be at least 500MB per core, got {self.memory} for {self.cores} cores"
            )
        if self.host and self.interface:
            raise ValueError("give host or interface, not both")
        return self

    @property
    def job_memory(self) -> str:
        return self.memory or f"{2 * self.cores}GB"

    @property
    def clusters(self) -> tuple[str, ...]:
        """The Slurm clusters named by a `--clusters` directive or by SBATCH_CLUSTERS."""
        if self.system != "slurm":
            return ()
        directives = " ".join([*self.job_extra_directives, *self.driver.job_extra_directives])
        values = [*_CLUSTERS_DIRECTIVE.findall(directives), os.environ.get("SBATCH_CLUSTERS", "")]
        return tuple(sorted(set(",".join(values).split(",")) - {""}))

    def get_queue(self, root: Path, role: str) -> JobQueue:
        return JobQueue(self.system, make_job_name(root, role), self.clusters)

    def build_worker_script(
        self, paths: ExecutorPaths, address: str, key_directory: Path, worker_name: str
    ) -> str:
        """Workers retire before the wall time, so that the batch system need not kill them."""
        lifetime_s = self.walltime_s - min(300, self.walltime_s // 5)
        arguments = [
            *("--nworkers", str(self.cores), "--lifetime", f"{lifetime_s}s"),
            *worker_process.build_security_arguments(key_directory),
        ]
        job = self._build_job(
            self,
            paths,
            WORKER_ROLE,
            scheduler=address,
            name=worker_name,
            cores=self.cores,
            processes=self.cores,
            memory=self.job_memory,
            interface=self.interface,
            death_timeout=_WORKER_STARTUP_TIMEOUT_S,
            python=f"{shlex.quote(self.python)} -P",
            worker_command=worker_process.__name__,
            worker_extra_args=list(map(shlex.quote, arguments)),
        )
        return str(job.job_script())

    def build_probe_script(self, paths: ExecutorPaths) -> str:
        """Return a script that requests a worker job's resources and exits immediately."""
        job = self._build_job(self, paths, WORKER_ROLE, cores=self.cores, memory=self.job_memory)
        return "\n".join([_SHEBANG, job.job_header, "true", ""])

    def build_driver_script(self, paths: ExecutorPaths, python_arguments: list[str]) -> str:
        """The driver's queue, account and wall time default to those of the workers."""
        defaults = self.model_dump(include={"queue", "account", "walltime"})
        resources = JobResources(**defaults | self.driver.model_dump(exclude_unset=True))
        memory = resources.memory or "4GB"
        job = self._build_job(resources, paths, DRIVER_ROLE, cores=1, memory=memory)
        command = "exec " + shlex.join([self.python, *python_arguments])
        return "\n".join([_SHEBANG, job.job_header, *self._build_prologue(paths), command, ""])

    def _build_prologue(self, paths: ExecutorPaths) -> list[str]:
        # Directives cannot quote a path, so the shell redirects the output instead.
        log = shlex.quote(str(paths.job_logs)) + '/"$(hostname)-$$.txt"'
        return [f"exec >>{log} 2>&1", *self.job_script_prologue]

    def _build_job(
        self, resources: JobResources, paths: ExecutorPaths, role: str, **options: Any
    ) -> Job:
        import dask_jobqueue

        hours, minutes = divmod(-(-resources.walltime_s // 60), 60)
        options["walltime"] = f"{hours:02}:{minutes:02}" + ":00" * (self.system != "lsf")
        options["account" if self.system in ("slurm", "pbs") else "project"] = resources.account
        directives = ["-o /dev/null"]
        if self.system == "pbs":
            directives.append("-j oe")
        if self.system in ("pbs", "sge"):
            options["resource_spec"] = self.resource_spec
            # These systems ignore the shebang, and default to the queue's or the login shell.
            if not any(line.startswith("-S") for line in resources.job_extra_directives):
                directives.append("-S /bin/bash")
        return getattr(dask_jobqueue, f"{self.system.upper()}Cluster").job_cls(
            job_name=make_job_name(paths.root, role),
            queue=resources.queue,
            job_extra_directives=directives + resources.job_extra_directives,
            job_directives_skip=self.job_directives_skip,
            job_script_prologue=self._build_prologue(paths),
            shebang=_SHEBANG,
            **options,
        )
