"""A one-node Slurm on 127.0.0.1, for a process that has network and mount namespaces of its own."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from workbench import stopped_afterwards, wait_until

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
MinJobAge=3600
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=100000
PartitionName=main Nodes={host} Default=YES State=UP
"""


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@contextmanager
def slurm_cluster(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace of its own"
    output("ip", "link", "set", "lo", "up")
    output("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or name lookups find no address
    host, cpus = socket.gethostname().split(".")[0], len(os.sched_getaffinity(0))
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, cpus=cpus))
    output("mount", "--bind", folder, "/etc/slurm")  # the executor drops SLURM_CONF
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    munge = ["munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files]
    with ExitStack() as running:
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            log = running.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
            running.enter_context(stopped_afterwards(daemon))
            wait_until((folder / "munge.socket").exists)
        wait_until(lambda: "idle" in subprocess.getoutput("sinfo --noheader"), 60)
        yield
