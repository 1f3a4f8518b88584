//! The things that requests hold, each of which has a budget.

/// What one request may hold of each kind of memory without a charge. Small requests therefore
/// never fail for the sake of others, and the limit on connections bounds what they hold.
const FREE_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    /// Choices that wait to start.
    QueuedChoices,
    /// A body until it has become prompts, and those until they start.
    QueuedBytes,
    /// A grammar from the start of its compilation, and each running choice's state in it.
    GrammarBytes,
    /// What a reply will be made of: prompts to echo, and its tokens if it is not streamed.
    CollectedBytes,
    /// What is ready for the client, until the socket has taken it.
    UnreadBytes,
}

impl Resource {
    pub(super) const ALL: [Self; 5] = [
        Self::QueuedChoices,
        Self::QueuedBytes,
        Self::GrammarBytes,
        Self::CollectedBytes,
        Self::UnreadBytes,
    ];

    /// How much of what a request holds counts against the budget.
    pub(super) fn counted(self, held: usize) -> usize {
        match self {
            Self::QueuedChoices => held,
            _ => held.saturating_sub(FREE_BYTES),
        }
    }
}

/// A budget has run out, and no other request held more of it than this one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{}", match .0 {
    Resource::QueuedChoices => "the queue is full (--max-queued-requests)",
    Resource::QueuedBytes => "the queue is full (--max-queued-bytes)",
    Resource::GrammarBytes => "there is no room for so large a grammar (--max-grammar-bytes)",
    Resource::CollectedBytes => "there is no room to keep so large a reply while it is generated",
    Resource::UnreadBytes => "there is no room to keep this reply until it is read (--max-unread-bytes)",
})]
pub struct OverBudget(pub Resource);

impl OverBudget {
    /// One word for the log.
    pub fn reason(self) -> &'static str {
        match self.0 {
            Resource::QueuedChoices => "max_queued_requests",
            Resource::QueuedBytes => "max_queued_bytes",
            Resource::GrammarBytes => "max_grammar_bytes",
            Resource::CollectedBytes => "max_collected_bytes",
            Resource::UnreadBytes => "max_unread_bytes",
        }
    }
}
