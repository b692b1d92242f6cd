//! The system calls that the standard library lacks.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use libc::c_int;
use rustix::event::{PollFd, poll};
use rustix::process::{Resource, getrlimit, setrlimit};

/// Signals a process, or the group `-target`. Returns whether there was one. Signal 0 only asks.
pub fn kill(target: i32, signal: c_int) -> bool {
    // SAFETY: takes only numbers. The three targets that mean "everyone" or "init" are excluded.
    target.unsigned_abs() > 1 && unsafe { libc::kill(target, signal) } == 0
}

/// Raises the limit on open files to at least `count`, as far as the system lets it.
pub fn allow_files(count: usize) {
    let mut limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(count as u64);
    if limit.current.is_some_and(|current| current < wanted) {
        limit.current = Some(wanted);
        // Running out of files has its own advice.
        let _ = setrlimit(Resource::Nofile, limit);
    }
}

pub fn group_of(pid: i32) -> Option<i32> {
    // SAFETY: takes only a number.
    Some(unsafe { libc::getpgid(pid) }).filter(|&group| group > 0)
}

/// Collects any one child that has ended.
pub fn reap() -> Option<(i32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    (pid > 0).then(|| (pid, ExitStatus::from_raw(status)))
}

/// Starts the command in a session of its own, out of reach of the terminal's signals.
pub fn detach(command: &mut Command) {
    let new_session = || Ok(rustix::process::setsid().map(drop)?);
    // SAFETY: `setsid` may be called between fork and exec.
    unsafe { command.pre_exec(new_session) };
}

/// Makes this process the parent of its descendants' orphans, and has the system send `command`
/// SIGTERM if this thread goes first.
#[cfg(target_os = "linux")]
pub fn bind_descendants(command: &mut Command) {
    // SAFETY: takes only numbers.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) };
    let follow_parent = || {
        // SAFETY: takes only numbers.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong) };
        Ok(())
    };
    // SAFETY: `prctl` may be called between fork and exec.
    unsafe { command.pre_exec(follow_parent) };
}

/// Only Linux offers this.
#[cfg(not(target_os = "linux"))]
pub fn bind_descendants(_: &mut Command) {}

/// Every process whose parent is `pid`.
#[cfg(target_os = "macos")]
pub fn children(pid: i32) -> Vec<i32> {
    let mut pids = vec![0; 4096];
    let bytes = size_of_val(pids.as_slice()) as c_int;
    // SAFETY: the buffer is as long as is said.
    unsafe { libc::proc_listchildpids(pid, pids.as_mut_ptr().cast(), bytes) };
    pids.retain(|&child| child > 0);
    pids
}

/// Every process whose parent is `pid`.
#[cfg(not(target_os = "macos"))]
pub fn children(pid: i32) -> Vec<i32> {
    // Not every kernel has /proc/PID/task/TID/children.
    let child = |entry: std::fs::DirEntry| {
        let child: i32 = entry.file_name().to_str()?.parse().ok()?;
        let stat = std::fs::read(entry.path().join("stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let parent = stat.rsplit_once(") ")?.1.split(' ').nth(1)?;
        (parent.parse() == Ok(pid)).then_some(child)
    };
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(child).collect()
}

/// Sleeps until a file is ready, a signal comes or the time is up. Returns whether one is ready.
pub fn wait_for(interests: &mut [PollFd], limit: Option<Duration>) -> bool {
    // macOS takes whole milliseconds, in 32 bits.
    let limit = limit.and_then(|limit| limit.min(Duration::from_secs(1 << 20)).try_into().ok());
    poll(interests, limit.as_ref()).is_ok_and(|ready| ready > 0)
}

/// Whether the signal is ignored, as SIGHUP is under `nohup`.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Makes reading the terminal from the background fail with EIO, rather than stop the process.
pub fn survive_background_reads() {
    // SAFETY: installs no code.
    unsafe { libc::signal(libc::SIGTTIN, libc::SIG_IGN) };
}
