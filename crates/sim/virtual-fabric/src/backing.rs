//! The file behind a fabric: private to the user, and gone however its creator ends.

use std::{fs::File, io, os::fd::AsRawFd, path::PathBuf};

/// A file that child processes inherit, and a path for those whose parent closed it.
pub(crate) struct Backing {
    pub file: File,
    pub path: PathBuf,
    _cleanup: Option<named::Cleanup>,
}

impl Backing {
    pub fn create(id: u64) -> io::Result<Self> {
        let backing = match anonymous() {
            Some(backing) => backing,
            None => named::create(std::env::temp_dir().join(format!("boltmesh-fabric-{id:016x}")))?,
        };
        // SAFETY: clears close-on-exec on a descriptor that we own.
        if unsafe { libc::fcntl(backing.file.as_raw_fd(), libc::F_SETFD, 0) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(backing)
    }
}

#[cfg(target_os = "linux")]
fn anonymous() -> Option<Backing> {
    use std::os::{fd::FromRawFd, unix::fs::PermissionsExt};

    // SAFETY: the name is a C string.
    let fd = unsafe { libc::memfd_create(c"boltmesh-fabric".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
    file.set_permissions(PermissionsExt::from_mode(0o600))
        .ok()?;
    let path = format!("/proc/{}/fd/{fd}", std::process::id()).into();
    Some(Backing {
        file,
        path,
        _cleanup: None,
    })
}

#[cfg(not(target_os = "linux"))]
fn anonymous() -> Option<Backing> {
    None
}

/// Without `/proc` an unlinked file cannot be opened again. So the file keeps its name, and a shell
/// removes it when a pipe from the creator closes, which happens after SIGKILL too.
mod named {
    use std::{
        fs::File,
        io::{self, Read},
        os::unix::{fs::OpenOptionsExt, process::CommandExt},
        path::PathBuf,
        process::{Child, Command, Stdio},
    };

    pub(super) struct Cleanup(Child);

    impl Drop for Cleanup {
        fn drop(&mut self) {
            use io::Write;
            // A forked child may hold the pipe open, so end of file alone is not enough.
            if let Some(mut pipe) = self.0.stdin.take() {
                let _ = pipe.write_all(b"\n");
            }
            let _ = self.0.wait();
        }
    }

    pub(super) fn create(path: PathBuf) -> io::Result<super::Backing> {
        let script = r#"trap '' HUP INT TERM; echo; read -r line; /bin/rm -f -- "$1""#;
        let mut cleanup = Cleanup(
            Command::new("/bin/sh")
                .args(["-c", script, "boltmesh-fabric"])
                .arg(&path)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .process_group(0)
                .spawn()?,
        );
        if let Some(mut ready) = cleanup.0.stdout.take() {
            ready.read_exact(&mut [0])?;
        }
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&path)?;
        Ok(super::Backing {
            file,
            path,
            _cleanup: Some(cleanup),
        })
    }

    #[test]
    fn the_file_is_private_and_goes_when_the_pipe_closes() {
        use std::os::unix::fs::PermissionsExt;

        let path = std::env::temp_dir().join(format!("boltmesh $cleanup {}", std::process::id()));
        let mut backing = create(path.clone()).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        // All that a killed creator does is to close the pipe.
        let shell = &mut backing._cleanup.as_mut().unwrap().0;
        drop(shell.stdin.take());
        shell.wait().unwrap();
        assert!(!path.exists());
    }
}
