#!/bin/bash
# Cross-compiles for aarch64: type-checks every product crate, and generates code for the driver and the HAL, which contain the
# inline assembly. Nothing is linked or run.
set -euo pipefail

target=aarch64-unknown-linux-gnu
directory=$(realpath --canonicalize-missing "${CARGO_TARGET_DIR:-target}/aarch64")

if [[ ! -d $(rustc --print target-libdir --target $target) ]]; then
    if command -v micromamba >/dev/null; then
        # The target's standard library requires the matching compiler, which may be older than `rust-version`.
        [[ -d $directory/toolchain/lib/rustlib/$target ]] ||
            micromamba create --yes --quiet --prefix "$directory/toolchain" --channel conda-forge \
                "rust>=1.94" "rust-std-$target>=1.94" >/dev/null
        PATH=$directory/toolchain/bin:$PATH
        # Rust 1.95 stabilized these two library features.
        export RUSTC_WORKSPACE_WRAPPER=$directory/enable-features
        cat >"$RUSTC_WORKSPACE_WRAPPER" <<'END'
#!/bin/sh
RUSTC_BOOTSTRAP=1 exec "$@" '-Zcrate-attr=feature(cold_path, push_mut)'
END
        chmod +x "$RUSTC_WORKSPACE_WRAPPER"
    elif ! rustup target add $target; then
        echo "this suite needs Rust's standard library for $target, from rustup or micromamba" >&2
        exit 77
    fi
fi

export CARGO_PROFILE_DEV_OPT_LEVEL=0
options=(--quiet --locked --ignore-rust-version --target "$target" --target-dir "$directory")
cargo check "${options[@]}"
cargo build "${options[@]}" --package lanai-driver --lib
