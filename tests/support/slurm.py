"""A private one-node Slurm, with its own key, ports and state."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.runs import wait_until

PATH = f"{os.environ['PATH']}:/usr/sbin"
LOGIN_ADDRESS, NODE_ADDRESS = "192.0.2.1", "192.0.2.2"


def get_slurm_skip_reason():
    """Return why Slurm cannot be started on this host, or None."""
    if not all(shutil.which(name, path=PATH) for name in ("munged", "slurmctld", "slurmd")):
        return "needs munge and Slurm installed"
    if os.geteuid():
        return "only root can start slurmd"
    # Slurm's daemons bind to the address that the hostname resolves to.
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "the host's name must resolve to loopback"
    return None


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def can_create_namespaces():
    has_tools = all(shutil.which(name, path=PATH) for name in ("ip", "unshare", "nsenter"))
    return has_tools and not subprocess.run(["unshare", "--net", "true"]).returncode


@contextmanager
def enter_private_network():
    """Move this thread to a new network namespace, linked to a second one for the compute node.

    Yields the command prefix that runs a program in the node's namespace.
    """
    ip = shutil.which("ip", path=PATH)
    with ExitStack() as stack:
        original = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        os.unshare(os.CLONE_NEWNET)
        stack.callback(os.setns, original, os.CLONE_NEWNET)
        # The node's namespace exists until this process's input is closed.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        node = stack.enter_context(subprocess.Popen(command, **pipes))
        node.stdout.readline()
        node_prefix = ["nsenter", "--net", "--target", str(node.pid)]
        link = f"link add login type veth peer name node netns {node.pid}"
        subprocess.run([ip, *link.split()], check=True)
        for prefix, name, address in (
            ([], "login", LOGIN_ADDRESS),
            (node_prefix, "node", NODE_ADDRESS),
        ):
            script = f"link set lo up\naddress add {address}/24 dev {name}\nlink set {name} up\n"
            subprocess.run([*prefix, ip, "-batch", "-"], input=script, text=True, check=True)
        yield node_prefix


def build_slurm_conf(directory, is_private_network):
    host = socket.gethostname().partition(".")[0]
    addresses = [socket.gethostbyname(socket.gethostname())] * 2
    login_address, node_address = (LOGIN_ADDRESS, NODE_ADDRESS) if is_private_network else addresses
    settings = {
        "ClusterName": "tests",
        "SlurmctldHost": f"{host}({login_address})",
        "SlurmctldPort": find_free_port(),
        "SlurmdPort": find_free_port(),
        "AuthInfo": f"socket={directory}/munge",
        "StateSaveLocation": directory,
        "SlurmdSpoolDir": directory,
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdPidFile": directory / "node.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "SlurmdParameters": "config_overrides",
        "MailProg": "/bin/true",
        "KillWait": 5,
        "NodeName": f"only NodeHostname={host} NodeAddr={node_address} CPUs=8 RealMemory=64000",
    }
    if not is_private_network:
        settings["CommunicationParameters"] = "NoCtldInAddrAny,NoInAddrAny"
    partitions = "main Default=YES", "short MaxTime=10", "hidden Hidden=YES", "down State=DOWN"
    lines = [f"{key}={value}" for key, value in settings.items()]
    return "\n".join([*lines, *(f"PartitionName={p} Nodes=only" for p in partitions), ""])


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


def cancel_all_jobs():
    """Empty the queue. A driver job can submit another while it is being cancelled."""

    def cancel_remaining_jobs():
        if job_ids := run_slurm_command("squeue", "--all", "-h", "-o", "%i"):
            run_slurm_command("scancel", *job_ids)
        return not job_ids

    wait_until(cancel_remaining_jobs)


@contextmanager
def start_slurm(monkeypatch, node_prefix=()):
    """Listen on loopback or, with the `node_prefix` of `enter_private_network`, on that network."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/run")))
        directory.chmod(0o755)
        (directory / "key").write_bytes(secrets.token_bytes(128))
        (directory / "key").chmod(0o600)
        (directory / "slurm.conf").write_text(build_slurm_conf(directory, bool(node_prefix)))
        monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))

        def start_daemon(name, *arguments, prefix=()):
            command = [*prefix, shutil.which(name, path=PATH), *arguments]
            process = subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait)
            stack.callback(process.terminate)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start_daemon(
            "munged", "--foreground", *(f"--{k}={directory / v}" for k, v in files.items())
        )
        wait_until((directory / "munge").exists, 20)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "only", prefix=node_prefix)
        wait_until(lambda: run_slurm_command("sinfo", "-h", "-o", "%t") == ["idle"], 60)
        stack.callback(cancel_all_jobs)
        yield
