//! Keeps the values of environment variables that may come from a Secret out of messages.

use std::cmp::Reverse;

/// How the names of the variables that the runtime and its libraries read begin.
const PREFIXES: [&str; 6] = ["INFERRUM_", "VLLM_", "HF_", "HUGGING", "AWS_", "SSL_"];
/// Anything shorter is no secret, and would be found in ordinary words and numbers.
const MIN_BYTES: usize = 4;

/// Each secret value with its variable's name. The longest come first, since one may hold another.
#[derive(Clone, Default)]
pub struct Redactor(Vec<(String, String)>);

impl Redactor {
    /// `public` is `--public-env`. Without it, nothing is redacted.
    pub fn from_env(public: Option<&str>) -> Self {
        let Some(public) = public else { return Self::default() };
        let is_secret = |name: &str| {
            let is_read = PREFIXES.iter().any(|prefix| name.starts_with(prefix))
                || name.to_uppercase().ends_with("_PROXY");
            is_read && public.split(',').all(|listed| listed != name)
        };
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((value.to_str()?.trim().to_owned(), name.into_string().ok()?))
        });
        let mut secrets: Vec<_> =
            variables.filter(|(value, name)| value.len() >= MIN_BYTES && is_secret(name)).collect();
        secrets.sort_by_key(|(value, _)| Reverse(value.len()));
        Self(secrets)
    }

    /// For whole lines of a log, in which a number or a boolean may be a field of its own.
    pub fn without_numbers_and_booleans(mut self) -> Self {
        self.0.retain(|(value, _)| value.parse::<f64>().is_err() && value.parse::<bool>().is_err());
        self
    }

    /// Writes `$NAME` in place of each secret value.
    pub fn redact(&self, text: String) -> String {
        self.0.iter().fold(text, |text, (value, name)| text.replace(value, &format!("${name}")))
    }
}
