//! A socket by which a rank 0 on this Mac hands its answers straight to the front's thread.
//!
//! On its standard output, each token would pass through five more threads, and through ssh.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixListener;
use tokio::task::JoinHandle;

use crate::protocol::Report;
use crate::state::Server;

/// Dropping it closes the socket.
pub struct Shortcut {
    pub path: PathBuf,
    task: JoinHandle<io::Result<()>>,
}

impl Shortcut {
    /// The socket takes one connection, from this user, and then has no name.
    pub fn open(server: Arc<Server>) -> io::Result<Self> {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = tempfile::Builder::new().permissions(private).tempdir()?;
        let (path, runtime) = (folder.path().join("answers"), server.runtime.clone());
        let _context = runtime.enter();
        let listener = UnixListener::bind(&path)?;
        let task = runtime.spawn(async move {
            let (socket, _) = listener.accept().await?;
            drop((listener, folder));
            let mut lines = BufReader::new(socket).lines();
            while let Some(line) = lines.next_line().await? {
                if let Some(Report::Answer { id, piece }) = Report::parse(&line) {
                    server.state().requests.deliver(id, piece);
                }
            }
            Ok(())
        });
        Ok(Self { path, task })
    }
}

impl Drop for Shortcut {
    fn drop(&mut self) {
        self.task.abort();
    }
}
