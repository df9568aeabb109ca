# shellcheck shell=bash
# SPDX-License-Identifier: GPL-2.0
# Where the toolchain root and the guest kernels live. Each is named after a
# digest of its inputs, so checkouts share them and a changed input starts afresh.
# shellcheck disable=SC2034

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CACHE=${RGNI_CACHE:-/var/cache/rgni}
VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' "$TOP/Cargo.toml")
SUITE=trixie
LINUX_VERSION=7.0.13
LINUX_SOURCE=$CACHE/linux-$LINUX_VERSION

die() {
	echo "rgni: $*" >&2
	exit 1
}

need_root() {
	[ "$EUID" = 0 ] || die "entering the toolchain's root takes root's privileges: run this again with sudo -E"
}

# The words of the given files, without comments.
words() { sed 's/^#.*//' "$@" | xargs -n 1; }
digest() { sort | sha256sum | cut -c 1-12; }

ROOT=$CACHE/root-$SUITE-$(words "$TOP/scripts/packages.txt" | digest)
STOCK_ROOT=$CACHE/stock-$SUITE-$(words "$TOP/scripts/stock-packages.txt" | digest)

# kernel_config base|debug
kernel_config() {
	grep -h '^CONFIG_' "$TOP/scripts/guest-kernel/base.config"
	[ "$1" = base ] || grep -h '^CONFIG_' "$TOP/scripts/guest-kernel/$1.config"
}

# kernel_build base|debug
kernel_build() { echo "$LINUX_SOURCE-$SUITE-$1-$(kernel_config "$1" | digest)"; }

# Python tools that Debian lacks.
VENV=$CACHE/venv-$SUITE-$(words "$TOP/scripts/requirements.txt" | digest)

# Only `make fuzz` needs it, so it is no part of the root.
LIBFUZZER=$CACHE/libfuzzer-$SUITE/libFuzzer.a

# lustre_tree base|debug
lustre_tree() {
	local named=${LUSTRE:-}
	[ "$1" = base ] || named=${LUSTRE_DEBUG:-}
	"$TOP/scripts/find-lustre" "$(kernel_build "$1")" "$named"
}
