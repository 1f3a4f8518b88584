//! How a request, and each of its choices, can end.

use inferrum_engine::Finish;

/// Why a choice is complete, as its client is told.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinishReason {
    /// It met an end token or a stop string.
    Stop,
    /// It stopped after calling at least one tool.
    ToolCalls,
    /// It reached `max_tokens`.
    Length,
}

/// What became of a request or a choice, as it is counted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Finished(Finish),
    /// The request was refused, or ended because a budget ran out.
    Rejected,
    /// The client left, or was cut off for not reading.
    Aborted,
    Failed,
}

/// What became of a request, for its metrics and its log line. It holds none of the client's text.
#[derive(Debug, Clone, Copy)]
pub struct Outcome {
    pub ending: Ending,
    pub status: u16,
    /// A fixed word, unless the request succeeded.
    pub reason: Option<&'static str>,
}

impl Outcome {
    /// 499 is nginx's status for this, and has become the custom.
    pub const CLIENT_LEFT: Self =
        Self { ending: Ending::Aborted, status: 499, reason: Some("client_left") };
    pub const FAILED: Self =
        Self { ending: Ending::Failed, status: 500, reason: Some("internal_error") };
}

impl Ending {
    /// The value of `outcome` in metrics, logs and request records.
    pub fn outcome(self) -> &'static str {
        match self {
            Self::Finished(_) => "success",
            Self::Rejected => "rejected",
            Self::Aborted => "aborted",
            Self::Failed => "error",
        }
    }

    /// The value of vLLM's `finished_reason` label. A rejected request has none.
    pub fn finished_reason(self) -> Option<&'static str> {
        match self {
            Self::Finished(Finish::Stop) => Some("stop"),
            Self::Finished(Finish::Length) => Some("length"),
            Self::Rejected => None,
            Self::Aborted => Some("abort"),
            Self::Failed => Some("error"),
        }
    }
}
