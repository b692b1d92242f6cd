//! Why a call cannot succeed.

use boltmesh_base::Diagnostic;

pub(crate) type Result<T> = std::result::Result<T, Box<Failure>>;

pub(crate) enum Failure {
    /// Found by this library, on this rank alone.
    Local(Diagnostic),
    /// Reported by boltmesh.
    Job(boltmesh::Error),
}

impl From<boltmesh::Error> for Box<Failure> {
    #[cold]
    fn from(error: boltmesh::Error) -> Self {
        Box::new(Failure::Job(error))
    }
}

#[cold]
pub(crate) fn local(cause: std::fmt::Arguments<'_>, next: &str) -> Box<Failure> {
    Box::new(Failure::Local(Diagnostic::new(cause.to_string(), next)))
}

/// Returns a [`Failure::Local`]: a formatted cause, then `;` and the next step.
macro_rules! refuse {
    ($format:literal $(, $argument:expr)*; $next:expr) => {
        return Err($crate::failure::local(format_args!($format $(, $argument)*), $next))
    };
}

pub(crate) use refuse;
