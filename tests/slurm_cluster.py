"""A real Slurm of one node, in namespaces of its own: it has only loopback, and ends as a whole."""

import contextlib
import os
import subprocess
import time

# A requeued job waits for `cred_expire` seconds. The node claims whatever the examples ask for.
CONFIG = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost CPUs=64 RealMemory=1000000 Gres=gpu:4
PartitionName=all Nodes=localhost Default=YES
"""
# Slurm takes any device file for a GPU, and then sets each task's environment as for real ones.
GPUS = "Name=gpu File=/dev/null,/dev/zero,/dev/full,/dev/urandom\n"
DAEMONS = """\
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, getaddrinfo finds no IPv4 for Slurm.
mkdir state spool
mungekey --create --keyfile=munge.key
munged --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket \
    --pid-file=$PWD/munge.pid --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld -D &
slurmd -D -N localhost &
touch started
wait
"""


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@contextlib.contextmanager
def slurm_cluster(folder):
    """Yields a function that runs a command on the node, and returns its stdout."""
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "gres.conf").write_text(GPUS)
    config = {"SLURM_CONF": str(folder / "slurm.conf")}
    unshare = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    daemons = subprocess.Popen(
        [*unshare, "bash", "-ec", DAEMONS], cwd=folder, env=os.environ | config
    )

    def on_node(*argv, **variables):
        enter = ["nsenter", f"--net=/proc/{daemons.pid}/ns/net"]
        env = os.environ | config | variables
        return subprocess.check_output([*enter, *argv], env=env, text=True, timeout=300).strip()

    try:
        wait_until((folder / "started").exists, 30)
        wait_until(lambda: on_node("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield on_node
    finally:
        daemons.kill()
        daemons.wait()
