#!/usr/bin/env bash
# Builds and tests for Arm from Linux, with the oldest Rust that the project supports.
set -euo pipefail

readonly RUST=1.94.0 ZIG=0.17.1 ZIGBUILD=0.24.1
readonly DARWIN=aarch64-apple-darwin ARM_LINUX=aarch64-unknown-linux-gnu
readonly CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/boltmesh

usage() {
    cat <<EOF
usage: scripts/cross.sh COMMAND

  install                    fetch every tool now; each command otherwise fetches its own
  neon                       run the reduction kernels' tests under qemu-aarch64
  counts                     count a small call's requests and instructions, on Arm too
  darwin-check [CARGO_ARGS]  run clippy for $DARWIN, by default on the workspace
  darwin                     build the macOS wheel into target/cross/dist, and check its Mach-O files

Rust $RUST and Zig go to $CACHE, and builds to target/cross.
qemu and the Arm C compiler come from apt-get, which needs root.

example: scripts/cross.sh darwin-check -p boltmesh-transport
EOF
}

die() {
    printf 'error: %s\n  next: %s\n' "$1" "$2" >&2
    exit 1
}

have() { command -v "$1" >/dev/null; }

# apt_install PACKAGE...
apt_install() {
    if ! have apt-get || ((EUID != 0)); then
        die "missing Debian packages: $*" "sudo apt-get install --no-install-recommends $*"
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
}

# install_once DIR FUNCTION: has FUNCTION fill DIR, unless an earlier run finished doing so.
install_once() {
    mkdir -p "$CACHE"
    (
        flock 9
        if [[ ! -e $1/.complete ]]; then
            echo "installing $1" >&2
            rm -rf "$1"
            "$2" "$1"
            touch "$1/.complete"
        fi
    ) 9>"$1.lock"
}

fetch_rust() {
    micromamba create -q -y -p "$1" -c conda-forge \
        "rust=$RUST" "rust-std-$DARWIN=$RUST" "rust-std-$ARM_LINUX=$RUST"
}

fetch_zig() {
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3 python3-venv
    python3 -m venv "$1"
    "$1/bin/pip" install -q --disable-pip-version-check "ziglang==$ZIG" "cargo-zigbuild==$ZIGBUILD"
}

use_rust() {
    local prefix=$CACHE/rust-$RUST
    if [[ -e $prefix/.complete ]] || have micromamba; then
        install_once "$prefix" fetch_rust
    elif have rustup && rustup toolchain install "$RUST" --no-self-update --profile minimal \
        --component clippy --target "$DARWIN,$ARM_LINUX"; then
        prefix=$(rustup run "$RUST" rustc --print sysroot)
    else
        die "cannot get Rust $RUST for Arm: micromamba is not on PATH, and rustup is missing or failed" \
            "install micromamba (https://mamba.readthedocs.io) or rustup (https://rustup.rs), and run this again"
    fi
    # Cargo prefers the subcommands in CARGO_HOME, which belong to another Rust, unless PATH names
    # that directory further back.
    export PATH=$prefix/bin:$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
}

use_zig() {
    local prefix=$CACHE/zig-$ZIG-$ZIGBUILD
    install_once "$prefix" fetch_zig
    export PATH=$prefix/bin:$PATH
}

use_qemu() {
    if ! have qemu-aarch64 || ! have aarch64-linux-gnu-gcc || [[ ! -e /usr/aarch64-linux-gnu/lib/crt1.o ]]; then
        apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    fi
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
    # This core has half-precision and BF16 arithmetic. SVE and pointer authentication would slow qemu down.
    export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu max,sve=off,pauth=off -L /usr/aarch64-linux-gnu"
}

neon() {
    local log=$CARGO_TARGET_DIR/neon.log
    mkdir -p "$CARGO_TARGET_DIR"
    # Optimised as it ships, since the compiler is free to rewrite floating-point intrinsics.
    cargo test --release -p boltmesh-reduce --target "$ARM_LINUX" --test kernels -- \
        --include-ignored --color never | tee "$log"
    grep -qx 'test all_arm_kernels_run \.\.\. ok' "$log" ||
        die "the tests passed, but nothing shows that they ran the NEON kernels" \
            "restore the test all_arm_kernels_run in crates/core/reduce"
    # Like the M1, this core lacks BF16.
    CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER="qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu" \
        cargo test -q --release -p boltmesh-reduce --target "$ARM_LINUX" --test kernels -- neon_is_chosen known_results
}

counts() {
    cargo build --release -p boltmesh-mpi -p boltmesh-virtual --target "$ARM_LINUX"
    python3 benchmarks/counts.py --arm "$CARGO_TARGET_DIR/$ARM_LINUX/release"
}

darwin_check() {
    (($#)) || set -- --workspace
    cargo clippy --all-targets --target "$DARWIN" "$@" -- -D warnings
}

darwin() {
    local dist=$CARGO_TARGET_DIR/dist
    cargo-zigbuild zigbuild --release --locked --workspace --target "$DARWIN"
    rm -rf "$dist"
    BOLTMESH_BUILD=$CARGO_TARGET_DIR/$DARWIN/release pip wheel -q --disable-pip-version-check -w "$dist" .
    python3 scripts/macho.py "$dist"/*.whl
}

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export CARGO_TARGET_DIR=$PWD/target/cross

case "${1-} $#" in
"install 1")
    use_rust
    use_zig
    use_qemu
    ;;
"neon 1" | "counts 1")
    use_rust
    use_qemu
    "$1"
    ;;
"darwin-check "*)
    use_rust
    darwin_check "${@:2}"
    ;;
"darwin 1")
    # The wheel's man page is printed by this machine's own command, built as `make build` does.
    env -u CARGO_TARGET_DIR -u CARGO_PROFILE_RELEASE_OPT_LEVEL cargo build --release
    use_rust
    use_zig
    darwin
    ;;
"-h 1" | "--help 1") usage ;;
*)
    usage >&2
    exit 2
    ;;
esac
