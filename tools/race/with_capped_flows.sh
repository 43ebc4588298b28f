#!/bin/bash
# Runs two ranks of a program, in this network namespace and in a new one. A hash of a packet's ports picks its queue.
# usage: with_capped_flows.sh MEGABITS_PER_FLOW PROGRAM [ARGUMENT ...]
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
QUEUES=1024

cap_flows() {
    ip address add "192.0.2.$1/24" dev eth0
    ip link set eth0 mtu 9000 up
    ip link set lo up
    {
        echo 'qdisc add dev eth0 root handle 1: htb'
        for ((queue = 1; queue <= QUEUES; queue++)); do
            printf 'class add dev eth0 parent 1: classid 1:%x htb rate %dmbit burst 256k cburst 256k quantum 65536\n' \
                "$queue" "$2"
        done
    } | tc -batch -
    nft "add table inet flows; add chain inet flows out { type filter hook output priority 0; };
         add rule inet flows out meta priority set jhash tcp sport . tcp dport mod $QUEUES offset $((0x10001))"
}

export TUTTI_NRANKS=2 NCCL_COMM_ID=192.0.2.1:29400 NCCL_SOCKET_IFNAME=eth0 NCCL_NET=Socket
if [[ ${TUTTI_RANK-} == 1 ]]; then
    ip link add eth0 type veth peer name eth0 netns $PPID
    cap_flows 2 "$1"
    NCCL_HOSTID=second exec "${@:2}"
fi
export TUTTI_JOB_KEY=$RANDOM$RANDOM
TUTTI_RANK=1 unshare --net "$0" "$@" &
second=$!
until ip link show eth0 &>/dev/null; do kill -0 $second && sleep 0.01 || exit; done
cap_flows 1 "$1"
TUTTI_RANK=0 NCCL_HOSTID=first "${@:2}"
wait $second
