#!/usr/bin/env bash
# As root on Debian, install the named packages, or else all that the labs need.
set -euo pipefail

(($#)) || set -- slurmctld slurmd slurm-client munge iproute2 nftables qemu-system-x86 \
    busybox-static cpio kmod xz-utils ibverbs-providers ibverbs-utils libibverbs-dev perftest \
    python3-pyverbs python3-venv openmpi-bin python3-mpi4py iperf3 gcc git bindfs prometheus strace

if ((EUID != 0)) || ! command -v apt-get >/dev/null; then
    echo "Not root on Debian: installing nothing. Tests skip if they lack one of: $*"
    exit
fi
missing=()
for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
        missing+=("$package")
done
# The SoftRoCE lab also downloads a kernel once, which takes current package lists.
if ((${#missing[@]})) || [[ ! -d ${LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/softroce-lab}/kernel ]]; then
    apt-get update -qq
fi
if ((${#missing[@]})); then
    echo "Installing Debian packages: ${missing[*]}"
    # Debian starts the services that it installs, unless this file forbids it. Tests start their own.
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
fi
# Nor is Prometheus to start at the next boot, unless it was here before.
if [[ " ${missing[*]} " == *" prometheus "* ]]; then
    update-rc.d prometheus disable || true # a container may have no init
fi
