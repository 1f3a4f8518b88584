//! An error that ends the process, with a fixed word for whoever restarts it.

use std::fmt;
use std::io::{self, ErrorKind};
use std::path::Path;

use inferrum_fetch::ErrorKind as Fetch;
use inferrum_model::LoadError;

use crate::redaction::Redactor;

/// Kubernetes keeps this much of a termination message.
const MAX_LINE_BYTES: usize = 4096;

/// The operator reads these names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    ModelNotFound,
    ModelAccessDenied,
    DownloadFailed,
    DiskFull,
    UnsupportedModel,
    OutOfMemory,
    DeviceUnavailable,
    InvalidArguments,
    EngineFailed,
}

#[derive(Debug)]
pub struct Fatal {
    reason: Reason,
    error: anyhow::Error,
}

impl Fatal {
    /// `stage` is the reason for a failure at this point, unless a cause's type says more.
    pub fn new(stage: Reason, error: anyhow::Error) -> Self {
        let is_about_files = matches!(
            stage,
            Reason::ModelNotFound | Reason::DownloadFailed | Reason::UnsupportedModel
        );
        let of_fetch =
            error.downcast_ref::<inferrum_fetch::Error>().map(|error| match error.kind() {
                Fetch::NotFound => Reason::ModelNotFound,
                Fetch::AccessDenied | Fetch::Cache => Reason::ModelAccessDenied,
                Fetch::Unavailable => Reason::DownloadFailed,
                Fetch::DiskFull => Reason::DiskFull,
                Fetch::InvalidSettings => Reason::InvalidArguments,
                Fetch::InvalidModel => Reason::UnsupportedModel,
            });
        let of_cause = error.chain().find_map(|cause| {
            if let Some(load_error) = cause.downcast_ref::<LoadError>() {
                return Some(match load_error {
                    LoadError::Memory(_) => Reason::OutOfMemory,
                    LoadError::Flag(_) => Reason::InvalidArguments,
                    LoadError::Shape(_) => Reason::UnsupportedModel,
                });
            }
            match cause.downcast_ref::<io::Error>().filter(|_| is_about_files)?.kind() {
                ErrorKind::PermissionDenied => Some(Reason::ModelAccessDenied),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Some(Reason::DiskFull),
                _ => None,
            }
        });
        Self { reason: of_fetch.or(of_cause).unwrap_or(stage), error }
    }

    pub fn redacted(self, redactor: &Redactor) -> Self {
        Self { reason: self.reason, error: anyhow::Error::msg(redactor.redact(self.to_string())) }
    }

    /// Failing to write it changes nothing: the error has been printed.
    pub fn write_to(&self, path: &Path) {
        let mut line = format!("{:?}: {self}", self.reason);
        line.truncate(line.floor_char_boundary(MAX_LINE_BYTES - 2));
        _ = std::fs::write(path, line + "\n");
    }
}

/// One line, with every cause.
impl fmt::Display for Fatal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{:#}", self.error).replace('\n', " "))
    }
}

impl<E: Into<anyhow::Error>> From<E> for Fatal {
    fn from(error: E) -> Self {
        Self::new(Reason::EngineFailed, error.into())
    }
}

pub trait Because<T> {
    fn because(self, stage: Reason) -> Result<T, Fatal>;
}

impl<T, E: Into<anyhow::Error>> Because<T> for Result<T, E> {
    fn because(self, stage: Reason) -> Result<T, Fatal> {
        self.map_err(|error| Fatal::new(stage, error.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_cannot_be_read_is_no_damaged_model_and_the_line_stays_short() {
        let denied = || anyhow::Error::from(io::Error::from(ErrorKind::PermissionDenied));
        assert_eq!(Fatal::from(denied()).reason, Reason::EngineFailed);

        let file = tempfile::NamedTempFile::new().unwrap();
        let error = denied().context("é\n".repeat(5000));
        Fatal::new(Reason::UnsupportedModel, error).write_to(file.path());
        let line = std::fs::read_to_string(file).unwrap();
        assert!(line.starts_with("ModelAccessDenied: é é"), "{line}");
        assert!(line.len() < MAX_LINE_BYTES && line.lines().count() == 1);
    }
}
