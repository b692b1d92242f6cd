//! This installation of boltmesh: where its files are, and whether another can serve its jobs.

use std::env::consts::{ARCH, DLL_SUFFIX, OS};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use boltmesh_base::Diagnostic;
use xxhash_rust::xxh3::Xxh3;

/// The hidden subcommand that runs [`judge`].
pub const COMMAND: &str = "__is-build";

/// This program, with links resolved.
pub fn executable() -> Result<PathBuf> {
    let path = std::env::current_exe().and_then(std::fs::canonicalize);
    path.context("cannot find the boltmesh executable; was it replaced just now?")
}

/// The library that MLX loads.
pub fn mpi_library() -> Result<PathBuf> {
    let executable = executable()?;
    let name = format!("libboltmesh_mpi{DLL_SUFFIX}");
    // `cargo test` builds libraries only into `deps`.
    let places = [
        executable.with_file_name(&name),
        executable.with_file_name("deps").join(&name),
    ];
    places
        .into_iter()
        .find(|path| path.is_file())
        .with_context(|| {
            let next = "install boltmesh again, or build all of it with cargo build --release";
            Diagnostic::new(
                format!("{name} is not beside {}", executable.display()),
                next,
            )
        })
}

/// This installation.
pub struct Build {
    /// `VERSION_PLATFORM_DIGEST`.
    pub name: String,
    pub library: PathBuf,
    pub command: PathBuf,
}

impl Build {
    pub fn own() -> Result<Self> {
        let (library, command) = (mpi_library()?, executable()?);
        let mut digest = Xxh3::new();
        for path in [&library, &command] {
            let mut add = || {
                let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
                while let bytes @ [_, ..] = file.fill_buf()? {
                    digest.update(bytes);
                    let length = bytes.len();
                    file.consume(length);
                }
                std::io::Result::Ok(())
            };
            add().with_context(|| format!("cannot read {}", path.display()))?;
        }
        let version = env!("CARGO_PKG_VERSION");
        Ok(Self {
            name: format!("{version}_{OS}-{ARCH}_{:016x}", digest.digest()),
            library,
            command,
        })
    }
}

/// Exits with 0 if this installation can serve a launcher of the build `wanted`.
pub fn judge(wanted: &str) -> Result<ExitCode> {
    Ok(u8::from(!can_serve(&Build::own()?.name, wanted)).into())
}

/// On one platform the files must be the same, since builds from git share a version. Across
/// platforms the version is all that can be compared.
fn can_serve(own: &str, wanted: &str) -> bool {
    fn version_and_platform(name: &str) -> Option<(&str, &str)> {
        name.rsplit_once('_')?.0.split_once('_')
    }
    let both = version_and_platform(own).zip(version_and_platform(wanted));
    own == wanted || both.is_some_and(|(own, wanted)| own.0 == wanted.0 && own.1 != wanted.1)
}

#[test]
fn a_build_serves_its_twin_and_its_version_on_another_platform() {
    let serves = |wanted| can_serve("0.1.0_macos-aarch64_aa", wanted);
    assert!(serves("0.1.0_macos-aarch64_aa") && serves("0.1.0_linux-x86_64_bb"));
    assert!(!serves("0.1.0_macos-aarch64_bb") && !serves("0.2.0_linux-x86_64_aa") && !serves(""));
}
