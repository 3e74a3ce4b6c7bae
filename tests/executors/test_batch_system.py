"""`JobQueue` and the worker jobs, on scripts that print what each batch system's commands do."""

from types import SimpleNamespace

import pytest
from support.runs import read_lines

from cellflow.errors import CellflowError, RunStoppedError
from cellflow.executors import batch_cluster, batch_system
from cellflow.executors.base import ExecutorPaths
from cellflow.executors.batch_system import JobQueue, JobState, SubmissionError, make_job_name
from cellflow.executors.cluster_file import ClusterFile

BANNER = "echo 'Maintenance on 12 March 2027'; echo 2027"
SLURM_TIMEOUT = "echo 'error: Socket timed out on send/recv operation' >&2; exit 1"


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(batch_system, "RETRY_DELAYS_S", (0, 0, 0))
    monkeypatch.setattr(batch_cluster, "_MAX_POLL_INTERVAL_S", 0)


@pytest.mark.parametrize(
    ("system", "command", "output", "expected"),
    [
        ("slurm", "sbatch", "Submitted batch job 41", "41"),
        ("slurm", "sbatch", "Submitted batch job 41 on cluster far", "41;far"),
        ("slurm", "sbatch", "41;far", "41;far"),
        ("pbs", "qsub", "41.pbs01.example", "41.pbs01.example"),
        ("sge", "qsub", 'Your job 41 ("cf1-w") has been submitted', "41"),
        ("lsf", "bsub", "Job <41> is submitted to default queue <q2>.", "41"),
    ],
)
def test_job_id_is_parsed_after_banner(install_command, system, command, output, expected):
    install_command(command, f"{BANNER}; echo '{output}'; echo '7 days left'")
    assert JobQueue(system, "cf1-w").submit_job("") == expected


def test_lsf_refusal_includes_its_reason(install_command):
    install_command("bsub", "echo 'q9: No such queue. Job not submitted.' >&2; exit 255")
    with pytest.raises(SubmissionError, match="q9: No such queue"):
        JobQueue("lsf", "cf1-w").submit_with_retries("")


def test_submission_is_retried_after_timeout(install_command, tmp_path):
    install_command("squeue", "")
    fail_twice = f'if [ $(wc -l < "$STATE/sbatch.calls") -le 2 ]; then {SLURM_TIMEOUT}; fi'
    install_command("sbatch", f"{fail_twice}; echo Submitted batch job 41")
    assert JobQueue("slurm", "cf1-driver").submit_with_retries("") == "41"
    assert len(read_lines(tmp_path / "sbatch.calls")) == 3


def test_job_accepted_during_timeout_is_not_submitted_twice(install_command, tmp_path):
    install_command("sbatch", SLURM_TIMEOUT)
    install_command("squeue", "echo '40|RUNNING|cf1-driver|None\n41|PENDING|cf1-driver|None'")
    assert JobQueue("slurm", "cf1-driver").submit_with_retries("", other_ids=["40"]) == "41"
    assert len(read_lines(tmp_path / "sbatch.calls")) == 1


@pytest.mark.parametrize("body", [SLURM_TIMEOUT, "exec sleep 5"])
def test_unanswered_query_is_not_an_empty_queue(install_command, monkeypatch, body):
    monkeypatch.setattr(batch_system, "COMMAND_TIMEOUT_S", 0.1)
    install_command("squeue", body)
    assert JobQueue("slurm", "cf1-w").list_jobs(["41"]) is None


def test_job_on_another_cluster_is_queried_and_cancelled_there(install_command, tmp_path):
    output = "CLUSTER: far\n41|PENDING|cf1-w|Priority"
    install_command("squeue", f"""case "$*" in "-M far "*) echo '{output}';; esac""")
    install_command("scancel", "")
    expected = {"41;far": JobState("Priority")}
    clusters = ClusterFile(system="slurm", job_extra_directives="--clusters=far").clusters
    assert JobQueue("slurm", "cf1-w", clusters).list_jobs() == expected
    assert JobQueue("slurm", "cf1-w").list_jobs(["41;far"]) == expected
    JobQueue("slurm", "cf1-w").cancel_jobs(["41;far", "42"])
    assert read_lines(tmp_path / "scancel.calls") == ["-M far 41", "42"]


def test_reused_job_id_is_not_our_job(install_command):
    install_command("squeue", "echo '41|RUNNING|other|None'")
    assert JobQueue("slurm", "cf1-w").list_jobs(["41"]) == {}


def test_suspended_pbs_job_has_not_ended(install_command):
    states = {
        "1.pbs": "S",
        "2.pbs": "U",
        "3.pbs": "C",
        "4.pbs": "Q\n    comment = Can Never Run: x",
    }
    install_command("qselect", "echo '{}'".format("\n".join(states)))
    blocks = [f"Job Id: {i}\n    Job_Name = cf1-w\n    job_state = {s}" for i, s in states.items()]
    install_command("qstat", "echo '{}'".format("\n\n".join(blocks)))
    assert JobQueue("pbs", "cf1-w").list_jobs(["3.pbs"]) == {
        "1.pbs": JobState(),
        "2.pbs": JobState(),
        "4.pbs": JobState("Can Never Run: x", is_blocked=True),
    }


def test_sge_job_in_error_state_is_blocked(install_command):
    job = "<job_list><JB_job_number>{}</JB_job_number><JB_name>{}</JB_name>"
    job += "<state>{}</state></job_list>"
    jobs = job.format(1, "cf1-w", "Eqw") + job.format(2, "cf1-w", "qw") + job.format(3, "x", "r")
    listing = f"{BANNER}; echo '<job_info><job_info>{jobs}</job_info></job_info>'"
    details = "echo 'error reason    1:      cannot chdir to /gone'"
    install_command("qstat", f'if [ "$1" = -j ]; then {details}; else {listing}; fi')
    assert JobQueue("sge", "cf1-w").list_jobs(["1", "2"]) == {
        "1": JobState("state Eqw: cannot chdir to /gone", is_blocked=True),
        "2": JobState(),
    }


def test_finished_lsf_job_has_ended(install_command):
    output = "1 me PSUSP q h - cf1-w Jan 8 01:00\n2 me DONE q h n cf1-w Jan 8 01:00"
    install_command("bjobs", f"echo '{output}'; echo 'Job <3> is not found' >&2; exit 255")
    assert JobQueue("lsf", "cf1-w").list_jobs(["1", "2", "3"]) == {"1": JobState()}


@pytest.fixture
def workers(tmp_path):
    """Worker jobs whose scheduler has the workers in `workers.cluster.scheduler.workers`."""
    cluster = SimpleNamespace(scheduler=SimpleNamespace(workers={}), scheduler_address="tls://d:1")
    paths = ExecutorPaths(tmp_path, tmp_path, tmp_path / "log", tmp_path)
    config = ClusterFile(system="slurm", cores=1, max_jobs=1)
    return batch_cluster.BatchWorkers(config, paths, cluster, tmp_path)


@pytest.mark.parametrize("was_accepted", [False, True])
def test_worker_jobs_outlast_slurm_outage(install_command, workers, tmp_path, was_accepted):
    install_command("sbatch", SLURM_TIMEOUT)
    install_command("squeue", SLURM_TIMEOUT)
    for _ in range(3):
        workers.scale_workers(1, lambda: 0)
    assert "timed out" in workers.wait_reason
    install_command("sbatch", "echo Submitted batch job 41")
    install_command(
        "squeue", f"echo '41|PENDING|{make_job_name(tmp_path, 'w')}|None'" * was_accepted
    )
    workers.scale_workers(1, lambda: 0)
    install_command("squeue", SLURM_TIMEOUT)
    for _ in range(5):
        workers.scale_workers(1, lambda: 0)
    assert len(read_lines(tmp_path / "sbatch.calls")) == (1 if was_accepted else 2)


def test_blocked_worker_jobs_are_cancelled_and_stop_run(install_command, workers, tmp_path):
    install_command("sbatch", "echo Submitted batch job 41")
    install_command("squeue", f"echo '41|PENDING|{make_job_name(tmp_path, 'w')}|InvalidQOS'")
    install_command("scancel", "")
    with pytest.raises(CellflowError, match="can never start: InvalidQOS"):
        for _ in range(5):
            workers.scale_workers(1, lambda: 0)
    assert read_lines(tmp_path / "scancel.calls") == ["41"] * 3


def test_expiring_jobs_stop_run_only_without_progress(install_command, workers):
    install_command("sbatch", "echo Submitted batch job 41")
    install_command("squeue", "")
    connected = {i: SimpleNamespace(name=f"job{i}", processing=()) for i in range(20)}
    workers.cluster.scheduler.workers.update(connected)
    for progress in range(6):
        workers.scale_workers(1, lambda progress=progress: progress)
    with pytest.raises(RunStoppedError, match="increase walltime"):
        for _ in range(3):
            workers.scale_workers(1, lambda: 5)
