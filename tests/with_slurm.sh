#!/usr/bin/env bash
# Runs a command against a private one-node Slurm on the loopback address, and takes it down afterwards.
set -euo pipefail
for program in munged slurmctld slurmd sbatch; do
  command -v "$program" >/dev/null || { echo "Install Debian's slurmctld, slurmd, slurm-client and munge." >&2; exit 1; }
done
home=$(mktemp -d)
chmod 755 "$home"
trap 'scancel --me || true; kill $(jobs -p); wait; rm -rf "$home"' EXIT
node=$(hostname -s)
export SLURM_CONF=$home/slurm.conf
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$node(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=5
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 RealMemory=8192
PartitionName=main Nodes=$node Default=YES PriorityTier=1
PartitionName=urgent Nodes=$node PriorityTier=2
CONF
mkdir "$home/state" "$home/spool"
mungekey --create --keyfile "$home/munge.key"
munged --foreground --force --key-file "$home/munge.key" --socket "$home/munge.socket" \
  --pid-file "$home/munge.pid" --seed-file "$home/munge.seed" 2>"$home/munge.log" &
until [ -S "$home/munge.socket" ]; do sleep 0.2; kill -0 $!; done
slurmctld -D >"$home/slurmctld.log" 2>&1 &
slurmd -D -N "$node" >"$home/slurmd.log" 2>&1 &
timeout 60 sh -c 'until sinfo -h -o %T | grep -qx idle; do sleep 1; done' || { tail "$home"/*.log >&2; exit 1; }
"$@"
