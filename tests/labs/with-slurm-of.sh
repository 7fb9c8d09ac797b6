#!/usr/bin/env bash
# Run a command with the SLURM of a newer Debian release in place of the installed one.
#
# Usage, as root: with-slurm-of.sh RELEASE COMMAND...
#
# Nothing is installed. The packages are unpacked into a temporary folder, pointed at their own
# libc, and mounted over the installed files in a mount namespace that ends with the command.
set -euo pipefail

release=${1:?give a Debian release, such as trixie}
shift
"$(dirname "$0")/install-packages.sh" patchelf
dir=$(mktemp -d /tmp/meshctl-slurm-XXXXXX)
trap 'rm -rf --one-file-system "$dir"' EXIT
chmod 755 "$dir"

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $release main" >"$dir/sources"
mkdir -p "$dir/lists/partial"
apt=(apt-get -qq -o Dir::Etc::SourceList="$dir/sources" -o Dir::Etc::SourceParts=-
    -o Dir::State::Lists="$dir/lists" -o Dir::Cache="$dir" -o APT::Sandbox::User=root)
"${apt[@]}" update
(cd "$dir" && "${apt[@]}" download slurmctld slurmd slurm-client slurm-wlm-basic-plugins \
    libc6 libhttp-parser2.9 libhwloc15 liblua5.1-0)
for package in "$dir"/*.deb; do dpkg-deb -x "$package" "$dir"; done

lib=/usr/lib/$(gcc -dumpmachine)
mounts=("$lib/slurm-wlm")
for program in /usr/bin/s{batch,alloc,run,queue,info,cancel,control,diag} /usr/sbin/slurm{ctld,d,stepd}-wlm; do
    patchelf --set-interpreter "$dir$lib"/ld-linux-*.so.* "$dir$program"
    patchelf --force-rpath --set-rpath "$dir$lib:$lib/slurm-wlm" "$dir$program"
    mounts+=("$program")
done
# shellcheck disable=SC2016
unshare --mount bash -ec 'for path in $1; do mount --bind "$0$path" "$path"; done
    shift; slurmd -V; exec "$@"' "$dir" "${mounts[*]}" "$@"
