//! The routes that generate text.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Completions,
    Chat,
}

impl Route {
    /// The value of the `route` label in metrics.
    pub fn label(self) -> &'static str {
        match self {
            Self::Completions => "completions",
            Self::Chat => "chat",
        }
    }

    /// Makes the id of a request, which its reply, its log line and its record share.
    pub fn new_id(self) -> String {
        let prefix = match self {
            Self::Completions => "cmpl",
            Self::Chat => "chatcmpl",
        };
        format!("{prefix}-{:032x}", rand::random::<u128>())
    }
}
