//! The one error type.

use std::fmt;

use boltmesh_bootstrap::BootstrapError;
pub use boltmesh_engine::FailureKind as ErrorKind;
use boltmesh_engine::{Failure, WorldRank};

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call failed. It prints as the cause, any details, and what to do next.
#[derive(Clone)]
pub struct Error(pub(crate) Box<Failure>);

impl Error {
    /// The kind. After any but [`ErrorKind::Usage`], every later call fails too.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The rank of the job that is at fault, if one is.
    pub fn rank(&self) -> Option<usize> {
        self.0.rank.map(|rank| rank.0)
    }

    #[cold]
    pub(crate) fn usage(cause: String, next: &str) -> Self {
        Self::from_failure(Failure::new(ErrorKind::Usage, None, cause, next))
    }

    pub(crate) fn setup(rank: Option<usize>, cause: String, next: &str) -> Self {
        let rank = rank.map(WorldRank);
        Self::from_failure(Failure::new(ErrorKind::Setup, rank, cause, next))
    }

    pub(crate) fn from_failure(failure: Failure) -> Self {
        Self(Box::new(failure))
    }

    pub(crate) fn from_bootstrap(error: BootstrapError) -> Self {
        Self::setup(error.rank, error.diagnostic.cause, &error.diagnostic.next)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.diagnostic.fmt(f)
    }
}

/// `main` and `unwrap` print errors this way, and people read them.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}
