"""Submits, queries and cancels jobs through the commands of Slurm, PBS, SGE and LSF."""

import getpass
import hashlib
import os
import re
import subprocess
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from cellflow.errors import CellflowError

WORKER_ROLE, DRIVER_ROLE, PROBE_ROLE = "w", "driver", "probe"
COMMAND_TIMEOUT_S = 60
RETRY_DELAYS_S = (1, 2, 4, 8, 15, 30, 60, 120, 240)
_REASON_TIMEOUT_S = 10
_TIMEOUT_EXIT_CODE = 124
# These would filter or reformat the output, or make a command block.
_IGNORED_VARIABLES = ("SQUEUE_", "SCANCEL_", "SBATCH_WAIT", "LSB_BJOBS_FORMAT")
_SUBMIT_COMMANDS = {"slurm": "sbatch", "pbs": "qsub", "sge": "qsub", "lsf": "bsub"}
_CANCEL_COMMANDS = {"slurm": "scancel", "pbs": "qdel", "sge": "qdel", "lsf": "bkill"}
# Patterns for a whole line, so that a site's banner cannot match. Earlier ones take precedence.
_JOB_ID_PATTERNS = {
    "slurm": (r"Submitted batch job (\d+)(?: on cluster (\S+))?", r"(\d+)(?:;(\S+))?"),
    "pbs": (r"(\d+\.[A-Za-z][\w.@-]*)", r"(\d+)"),
    "sge": (r'Your job (\d+) \(".*"\) has been submitted\.?', r"(\d+)"),
    "lsf": (r"Job <(\d+)> is submitted.*",),
}
_TRANSIENT_ERROR = re.compile(
    r"timed? ?out|try again|temporar|(unable to|cannot) (contact|connect|send|receive)"
    r"|connect(ion)? (failure|refused|reset)|not responding|zero bytes|standby mode"
    r"|transport endpoint|communication (error|failure)|commlib error",
    re.IGNORECASE,
)
_UNKNOWN_JOB = re.compile(
    r"Invalid job id|Unknown Job Id|Job has finished|is not found|No .*job found"
)
_SLURM_ENDED_STATES = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}
_SLURM_PERMANENT_REASON = re.compile(
    r"PartitionTimeLimit|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
    r"|launch failed requeued held"
)


class SubmissionError(CellflowError):
    """The batch system rejected a job."""


class BatchSystemUnavailableError(SubmissionError):
    """The batch system did not respond. The job may or may not have been accepted."""


class JobState(NamedTuple):
    """`reason` says why a job is pending. A blocked job cannot start without intervention."""

    reason: str = ""
    is_blocked: bool = False


def make_job_name(directory: Path, role: str) -> str:
    """Return a name that is fixed per `directory`, so a driver can find a dead driver's jobs."""
    return f"cf{hashlib.sha256(os.fsencode(directory.resolve())).hexdigest()[:8]}-{role}"


def run_command(*command: str, script: str = "") -> subprocess.CompletedProcess[str]:
    """Run `command` with `script` as input. A missing or hanging command gets an exit code."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_IGNORED_VARIABLES)}
    try:
        return subprocess.run(
            command,
            input=script,
            env=environment,
            capture_output=True,
            errors="surrogateescape",
            timeout=COMMAND_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        message = f"timed out after {COMMAND_TIMEOUT_S} s"
        return subprocess.CompletedProcess(command, _TIMEOUT_EXIT_CODE, "", message)
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


@dataclass(frozen=True)
class JobQueue:
    """The current user's jobs named `name` on a batch `system`.

    `clusters` are other Slurm clusters that may have such jobs. A job there has the id
    "NUMBER;CLUSTER", as `sbatch --parsable` prints it.
    """

    system: str
    name: str
    clusters: tuple[str, ...] = ()

    def submit_job(self, script: str, *options: str) -> str:
        """Submit `script` once, and return the job id. Raises `SubmissionError`."""
        if self.system == "slurm":  # takes precedence over SBATCH_JOB_NAME and the directives
            options = f"--job-name={self.name}", *options
        command = _SUBMIT_COMMANDS[self.system]
        result = run_command(command, *options, script=script)
        for pattern in _JOB_ID_PATTERNS[self.system] if result.returncode == 0 else ():
            if matches := list(re.finditer(rf"^\s*{pattern}\s*$", result.stdout, re.MULTILINE)):
                return ";".join(filter(None, matches[-1].groups()))
        output = " ".join(f"{result.stdout} {result.stderr}".split())
        error = BatchSystemUnavailableError if _TRANSIENT_ERROR.search(output) else SubmissionError
        problem = (
            f"failed with status {result.returncode}" if result.returncode else "gave no job id"
        )
        raise error(f"{command} {problem}: {output or 'no output'}")

    def submit_with_retries(
        self, script: str, *options: str, other_ids: Collection[str] = ()
    ) -> str:
        """Like `submit_job`, with exponential backoff while the batch system is unavailable.

        A command that timed out may have queued the job. Therefore any job of this name that is
        not in `other_ids` is adopted instead of submitting a duplicate.
        """
        other_numbers = {job_id.partition(";")[0] for job_id in other_ids}
        for delay_s in RETRY_DELAYS_S:
            try:
                return self.submit_job(script, *options)
            except BatchSystemUnavailableError:
                time.sleep(delay_s)
            for job_id in self.list_jobs() or ():
                if job_id.partition(";")[0] not in other_numbers:
                    return job_id
        return self.submit_job(script, *options)

    def list_jobs(self, known_ids: Collection[str] = ()) -> dict[str, JobState] | None:
        """Return the jobs that have not ended, or None if the batch system did not respond.

        Jobs are listed by name, because ids are reused. Any of `known_ids` that is missing from
        that list is also queried by id, because site defaults can hide jobs from listings.
        """
        try:
            jobs = dict(self._query_jobs(()))
            if missing_ids := sorted(set(known_ids) - jobs.keys()):
                jobs.update(self._query_jobs(missing_ids))
        except BatchSystemUnavailableError, ElementTree.ParseError:
            return None
        return jobs

    def find_blocking_reason(self, job_id: str) -> str:
        """Return why a job that was just submitted can never start, or "" if it may start.

        `sbatch --test-only` accepts a job that exceeds its partition's time limit.
        """
        deadline = time.monotonic() + _REASON_TIMEOUT_S
        while state := (self.list_jobs([job_id]) or {}).get(job_id):
            # Slurm replaces this provisional reason with a specific one when it next schedules.
            if state.reason != "PartitionConfig":
                return state.reason if state.is_blocked else ""
            if time.monotonic() > deadline:
                return state.reason
            time.sleep(0.5)
        return ""

    def cancel_jobs(self, job_ids: Collection[str]) -> None:
        for options, numbers in self._group_by_cluster(job_ids).items():
            run_command(_CANCEL_COMMANDS[self.system], *options, *numbers)

    def _group_by_cluster(self, job_ids: Collection[str]) -> dict[tuple[str, ...], list[str]]:
        groups: dict[tuple[str, ...], list[str]] = {}
        for number, _, cluster in (job_id.partition(";") for job_id in sorted(job_ids)):
            groups.setdefault(("-M", cluster) if cluster else (), []).append(number)
        return groups

    def _query_jobs(self, job_ids: Collection[str]) -> Iterator[tuple[str, JobState]]:
        """Query `job_ids`, or all jobs of this name if it is empty."""
        queries = {
            "slurm": self._query_slurm,
            "pbs": self._query_pbs,
            "sge": self._query_sge,
            "lsf": self._query_lsf,
        }
        return queries[self.system](job_ids)

    def _query_slurm(self, job_ids: Collection[str]) -> Iterator[tuple[str, JobState]]:
        groups = self._group_by_cluster(job_ids or ["", *(f";{name}" for name in self.clusters)])
        for options, numbers in groups.items():
            selection = ("-j", ",".join(numbers)) if job_ids else ("--me", "-n", self.name)
            output_format = "--all", "-h", "-t", "all", "-o", "%i|%T|%j|%r"
            output = _read_output("squeue", *options, *selection, *output_format)
            pattern = rf"^(\d+)\|(\w+)\|{re.escape(self.name)}\|(.*)$"
            for number, state, reason in re.findall(pattern, output, re.MULTILINE):
                if state not in _SLURM_ENDED_STATES:
                    reason = reason if state == "PENDING" and reason != "None" else ""
                    is_blocked = bool(_SLURM_PERMANENT_REASON.fullmatch(reason))
                    yield ";".join([number, *options[1:]]), JobState(reason, is_blocked)

    def _query_pbs(self, job_ids: Collection[str]) -> Iterator[tuple[str, JobState]]:
        if not job_ids:
            output = _read_output("qselect", "-N", self.name, "-u", getpass.getuser())
            job_ids = re.findall(r"^\d+(?:\.\S+)?$", output, re.MULTILINE)
        output = _read_output("qstat", "-f", *job_ids) if job_ids else ""
        # The server name in an id may be abbreviated differently by each command.
        requested_ids = {job_id.partition(".")[0]: job_id for job_id in job_ids}
        for block in output.replace("\n\t", "").split("Job Id:")[1:]:
            fields = dict(re.findall(r"^ +(\S+) = (.*)$", block, re.MULTILINE))
            state, job_id = fields.get("job_state"), block.split()[0]
            # Suspended (S, U), moving (T, M) and all other states are not ended.
            if fields.get("Job_Name") == self.name and state not in ("C", "E", "F", "X"):
                reason = fields.get("comment", "") if state != "R" else ""
                job_id = requested_ids.get(job_id.partition(".")[0], job_id)
                yield job_id, JobState(reason, reason.startswith("Can Never Run"))

    def _query_sge(self, job_ids: Collection[str]) -> Iterator[tuple[str, JobState]]:
        if job_ids:  # this listing has no filters that could hide a job
            return
        output = _read_output("qstat", "-xml", "-u", getpass.getuser())
        document = ElementTree.fromstring(output[output.find("<job_info") :])
        for job in document.iter("job_list"):
            job_id, state = job.findtext("JB_job_number", ""), job.findtext("state", "")
            if job.findtext("JB_name") != self.name or "d" in state:
                continue
            reason = ""
            if "E" in state:
                details = run_command("qstat", "-j", job_id).stdout
                causes = re.findall(r"^error reason.*?:\s+(.*)$", details, re.MULTILINE)
                reason = ": ".join([f"state {state}", *causes[:1]])
            yield job_id, JobState(reason, "E" in state)

    def _query_lsf(self, job_ids: Collection[str]) -> Iterator[tuple[str, JobState]]:
        output = _read_output("bjobs", "-w", "-noheader", *(job_ids or ("-J", self.name)))
        for fields in map(str.split, output.splitlines()):
            if self.name in fields[3:] and fields[2] not in ("DONE", "EXIT"):
                yield fields[0], JobState()


def _read_output(*command: str) -> str:
    """An error counts as a response only if it says that the job does not exist."""
    result = run_command(*command)
    if result.returncode and not _UNKNOWN_JOB.search(result.stderr):
        raise BatchSystemUnavailableError(result.stderr)
    return result.stdout
