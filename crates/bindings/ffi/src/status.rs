//! Errors as codes with messages, and the guard that every function runs under.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use boltmesh::{ErrorKind, Group};
use boltmesh_base::Diagnostic;

/// BOLTMESH_OK or an error. After any error of a call on a group but BOLTMESH_ERROR_USAGE, every
/// later call of that job fails too. Later releases may add codes.
pub type boltmesh_status = c_int;

/// Success.
pub const BOLTMESH_OK: boltmesh_status = 0;
/// The arguments were wrong. Nothing was sent, and the job is unharmed.
pub const BOLTMESH_ERROR_USAGE: boltmesh_status = 1;
/// The job could not start.
pub const BOLTMESH_ERROR_SETUP: boltmesh_status = 2;
/// A rank's process or connection ended without a goodbye.
pub const BOLTMESH_ERROR_DIED: boltmesh_status = 3;
/// A rank ended in good order, but another still needed it.
pub const BOLTMESH_ERROR_LEFT: boltmesh_status = 4;
/// A rank stopped answering.
pub const BOLTMESH_ERROR_SILENT: boltmesh_status = 5;
/// Ranks made different calls.
pub const BOLTMESH_ERROR_OUT_OF_STEP: boltmesh_status = 6;
/// Ranks wait for each other.
pub const BOLTMESH_ERROR_DEADLOCK: boltmesh_status = 7;
/// A call took longer than BOLTMESH_DEADLINE allows.
pub const BOLTMESH_ERROR_DEADLINE: boltmesh_status = 8;
/// A message was damaged, and could not be sent again.
pub const BOLTMESH_ERROR_CORRUPT: boltmesh_status = 9;
/// A rank gave up, or was told to stop by a signal.
pub const BOLTMESH_ERROR_ABORTED: boltmesh_status = 10;
/// This rank has closed the job.
pub const BOLTMESH_ERROR_CLOSED: boltmesh_status = 11;
/// A bug in boltmesh.
pub const BOLTMESH_ERROR_INTERNAL: boltmesh_status = 12;

pub(crate) type Result<T> = std::result::Result<T, Box<Failure>>;

pub(crate) struct Failure {
    status: boltmesh_status,
    rank: Option<usize>,
    message: CString,
}

impl Failure {
    #[cold]
    fn new(status: boltmesh_status, rank: Option<usize>, message: impl ToString) -> Box<Self> {
        let message = CString::new(message.to_string().replace('\0', "\\0")).unwrap_or_default();
        Box::new(Self {
            status,
            rank,
            message,
        })
    }
}

impl From<boltmesh::Error> for Box<Failure> {
    #[cold]
    fn from(error: boltmesh::Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Usage => BOLTMESH_ERROR_USAGE,
            ErrorKind::Setup => BOLTMESH_ERROR_SETUP,
            ErrorKind::Died => BOLTMESH_ERROR_DIED,
            ErrorKind::Left => BOLTMESH_ERROR_LEFT,
            ErrorKind::Silent => BOLTMESH_ERROR_SILENT,
            ErrorKind::OutOfStep => BOLTMESH_ERROR_OUT_OF_STEP,
            ErrorKind::Deadlock => BOLTMESH_ERROR_DEADLOCK,
            ErrorKind::Deadline => BOLTMESH_ERROR_DEADLINE,
            ErrorKind::Corrupt => BOLTMESH_ERROR_CORRUPT,
            ErrorKind::Aborted => BOLTMESH_ERROR_ABORTED,
            ErrorKind::Closed => BOLTMESH_ERROR_CLOSED,
            _ => BOLTMESH_ERROR_INTERNAL,
        };
        Failure::new(status, error.rank(), error)
    }
}

#[cold]
pub(crate) fn usage(cause: std::fmt::Arguments<'_>, next: &str) -> Box<Failure> {
    let message = Diagnostic::new(cause.to_string(), next);
    Failure::new(BOLTMESH_ERROR_USAGE, None, message)
}

thread_local! {
    static LAST: RefCell<Option<Box<Failure>>> = const { RefCell::new(None) };
}

/// Runs the body of a function. A panic stops here and fails the job of `group`, so that no
/// half-made call goes on using the caller's buffers, and no peer waits for it.
#[inline(always)]
pub(crate) fn guard(group: Option<&Group>, body: impl FnOnce() -> Result<()>) -> boltmesh_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => BOLTMESH_OK,
        Ok(Err(failure)) => record(failure),
        Err(panic) => {
            let _ = catch_unwind(AssertUnwindSafe(|| {
                group.map(|group| group.abort("boltmesh panicked"))
            }));
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("");
            let message = Diagnostic::new(format!("boltmesh panicked: {text}"), "report this bug");
            record(Failure::new(BOLTMESH_ERROR_INTERNAL, None, message))
        }
    }
}

#[cold]
fn record(failure: Box<Failure>) -> boltmesh_status {
    let status = failure.status;
    // A destructor may call after this thread's variables have gone. It still gets the code.
    let _ = LAST.try_with(|last| last.replace(Some(failure)));
    status
}

fn last<T>(read: impl FnOnce(&Failure) -> T) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_deref().map(read))
        .ok()?
}

/// The cause of this thread's latest error, any details, and what to do next; or "" if it has had
/// none. The text is valid until the thread's next error, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn boltmesh_error_message() -> *const c_char {
    last(|failure| failure.message.as_ptr()).unwrap_or(c"".as_ptr())
}

/// The rank that is at fault in this thread's latest error, or -1 if none is. It is numbered within
/// the whole job, whatever the group of the call.
#[unsafe(no_mangle)]
pub extern "C" fn boltmesh_error_rank() -> c_int {
    let rank = last(|failure| failure.rank).flatten();
    rank.and_then(|rank| rank.try_into().ok()).unwrap_or(-1)
}

/// A code's name, such as "out_of_step", or "unknown". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn boltmesh_status_name(status: boltmesh_status) -> *const c_char {
    let name: &CStr = match status {
        BOLTMESH_OK => c"ok",
        BOLTMESH_ERROR_USAGE => c"usage",
        BOLTMESH_ERROR_SETUP => c"setup",
        BOLTMESH_ERROR_DIED => c"died",
        BOLTMESH_ERROR_LEFT => c"left",
        BOLTMESH_ERROR_SILENT => c"silent",
        BOLTMESH_ERROR_OUT_OF_STEP => c"out_of_step",
        BOLTMESH_ERROR_DEADLOCK => c"deadlock",
        BOLTMESH_ERROR_DEADLINE => c"deadline",
        BOLTMESH_ERROR_CORRUPT => c"corrupt",
        BOLTMESH_ERROR_ABORTED => c"aborted",
        BOLTMESH_ERROR_CLOSED => c"closed",
        BOLTMESH_ERROR_INTERNAL => c"internal",
        _ => c"unknown",
    };
    name.as_ptr()
}

/// The library's version, such as "0.1.0". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn boltmesh_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_and_fails_the_job() {
        let alone = boltmesh::Config::new(0, vec![vec![vec![]]], "127.0.0.1:0");
        let world = boltmesh::join(&alone).unwrap();
        let status = guard(Some(&world), || panic!("at {}\0", world.rank()));
        assert_eq!(status, BOLTMESH_ERROR_INTERNAL);
        // SAFETY: the message is a C string, and no error comes between.
        let message = unsafe { CStr::from_ptr(boltmesh_error_message()) };
        assert_eq!(
            message,
            c"boltmesh panicked: at 0\\0\n  next: report this bug"
        );
        assert_eq!(world.barrier().unwrap_err().kind(), ErrorKind::Aborted);
    }
}
