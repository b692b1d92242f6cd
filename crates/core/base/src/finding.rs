//! What `check`, `discover` and `doctor` have to say.

use serde::Serialize;

use crate::Diagnostic;

/// How much a finding matters. Only an error makes a command fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    /// A job cannot run.
    Error,
    /// A job can run, but may be slow or fragile.
    Warning,
    /// Worth knowing.
    Note,
}

/// A position in a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Place {
    /// The line, counted from 1.
    pub line: usize,
    /// The character in that line, counted from 1.
    pub column: usize,
    /// The printable text around the position.
    #[serde(skip)]
    pub excerpt: String,
    /// How many characters of `excerpt` precede the position.
    #[serde(skip)]
    pub excerpt_column: usize,
}

/// One cause, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// A stable name for this kind of finding.
    pub code: &'static str,
    /// The Macs at fault, by their ssh names.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hosts: Vec<String>,
    /// What is wrong, and what to do.
    #[serde(flatten)]
    pub diagnostic: Diagnostic,
    /// Where in the file, if a file is at fault.
    #[serde(flatten)]
    pub place: Option<Place>,
    /// The position in the decoded file, until it is turned into `place`.
    #[serde(skip)]
    pub offset_bytes: Option<usize>,
}

impl Finding {
    /// A finding that stops a job.
    pub fn error(code: &'static str, cause: impl Into<String>, next: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            code,
            hosts: Vec::new(),
            diagnostic: Diagnostic::new(cause, next),
            place: None,
            offset_bytes: None,
        }
    }

    /// A finding that a job can live with.
    pub fn warning(code: &'static str, cause: impl Into<String>, next: impl Into<String>) -> Self {
        Self::error(code, cause, next).with_severity(Severity::Warning)
    }

    /// A finding that only informs.
    pub fn note(code: &'static str, cause: impl Into<String>, next: impl Into<String>) -> Self {
        Self::error(code, cause, next).with_severity(Severity::Note)
    }

    /// Blames a Mac.
    pub fn on(mut self, host: &str) -> Self {
        self.hosts.push(host.to_owned());
        self
    }

    /// Whether this finding stops a job.
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    /// The same finding, weighed differently.
    pub fn with_severity(self, severity: Severity) -> Self {
        Self { severity, ..self }
    }

    /// Points at a position in the decoded file.
    pub fn at(mut self, offset_bytes: usize) -> Self {
        self.offset_bytes = Some(offset_bytes);
        self
    }
}

impl From<Finding> for Diagnostic {
    fn from(mut finding: Finding) -> Self {
        if let Some(place) = finding.place {
            finding.diagnostic.cause += &format!(" (line {})", place.line);
        }
        finding.diagnostic
    }
}
