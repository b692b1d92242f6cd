//! The form of every error that a user sees.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What went wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Diagnostic {
    /// What happened and where, naming ranks as `rank N`.
    pub cause: String,
    /// What the user should do.
    pub next: String,
}

impl Diagnostic {
    /// A cause and its next step.
    pub fn new(cause: impl Into<String>, next: impl Into<String>) -> Self {
        let (cause, next) = (cause.into(), next.into());
        Self { cause, next }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}\n  next: {}", self.cause, self.next)
    }
}

impl std::error::Error for Diagnostic {}
