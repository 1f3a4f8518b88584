//! `--api-key`.

use axum::http::{HeaderMap, header};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::error::ApiError;

/// A digest, so that the time of a comparison does not even tell the key's length.
pub struct Key(Option<[u8; 32]>);

impl Key {
    pub fn new(key: Option<&str>) -> Self {
        Self(key.map(|key| Sha256::digest(key).into()))
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        const SCHEME: &[u8] = b"bearer ";
        let Some(wanted) = &self.0 else { return Ok(()) };
        let value = headers.get(header::AUTHORIZATION).map_or(&[][..], |value| value.as_bytes());
        let is_right = value.split_at_checked(SCHEME.len()).is_some_and(|(scheme, key)| {
            scheme.eq_ignore_ascii_case(SCHEME)
                && Sha256::digest(key.trim_ascii())[..].ct_eq(wanted).into()
        });
        if is_right { Ok(()) } else { Err(ApiError::wrong_key()) }
    }
}
