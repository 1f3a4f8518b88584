//! How a model marks reasoning and tool calls.
//!
//! A [`CallSyntax`] is the one definition of a call. The reply parser, the grammar and the calls
//! that are written back into a prompt all follow from it, so a new format that is made of these
//! parts is one more constant in [`CallSyntax::ALL`].

use std::hash::{DefaultHasher, Hash, Hasher};

use rand::distr::{Alphanumeric, SampleString};

pub mod harmony {
    pub const START: &str = "<|start|>";
    pub const CHANNEL: &str = "<|channel|>";
    pub const CONSTRAIN: &str = "<|constrain|>";
    pub const MESSAGE: &str = "<|message|>";
    /// Ends a message, and not the reply.
    pub const END: &str = "<|end|>";
    pub const RETURN: &str = "<|return|>";
    pub const CALL: &str = "<|call|>";

    pub const MARKERS: [&str; 7] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL];
}

/// Mistral's templates refuse an id that is not this many letters and digits.
pub const MISTRAL_ID_LENGTH: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    /// gpt-oss: a reply is a series of messages, each on a channel.
    Harmony,
    /// A reply is one text, with tags in it.
    Tagged { think: Option<ThinkTags>, calls: Option<CallFormat> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ThinkTags {
    pub open: &'static str,
    pub close: &'static str,
}

impl ThinkTags {
    pub const ALL: [Self; 2] =
        [Self { open: "<think>", close: "</think>" }, Self { open: "[THINK]", close: "[/THINK]" }];
}

/// A format is a reference to its definition, so it is cheap to copy.
pub type CallFormat = &'static CallSyntax;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct CallSyntax {
    /// A template of this format has all of these in its text or in a call that it writes.
    pub mentions: &'static [&'static str],
    /// The tags that the model was taught.
    pub tags: CallTags,
    /// Other tags that the model is known to write in their place. It may leave out their close.
    pub stray_tags: Option<CallTags>,
    pub opening: Opening,
    pub grouping: Grouping,
    /// White space between a tag and what it encloses, and between two calls that have tags.
    pub padding: &'static str,
    pub body: CallBody,
    pub ids: CallIds,
    /// A token that ends a turn which waits for a tool, besides the model's usual end tokens.
    pub end_token: Option<&'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CallTags {
    pub open: &'static str,
    pub close: Option<&'static str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Opening {
    Required,
    /// A call at the start of the reply needs no opening tag.
    OptionalAtStart,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Grouping {
    /// A turn has one call.
    Single,
    /// Each call has its own tags.
    TagsAroundEach,
    /// The tags enclose a JSON list of all the calls.
    List,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CallBody {
    /// `{"name": "f", ARGUMENTS_KEY: {…}}`
    Object { arguments_key: &'static str },
    /// `f ID_TAG id ARGUMENTS_TAG {…}`, in which the id and its tag may be left out.
    Named { id_tag: &'static str, arguments_tag: &'static str },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CallIds {
    /// Any id suits the template, and new ones look like OpenAI's.
    OpenAi,
    Mistral,
}

impl CallSyntax {
    /// A model has the first of these that its template fits.
    pub const ALL: [CallFormat; 5] =
        [Self::MISTRAL_NAMED, Self::MISTRAL_LIST, Self::GRANITE, Self::HERMES, Self::LLAMA_3];

    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`
    pub const HERMES: CallFormat = &Self {
        mentions: &["<tool_call>"],
        tags: CallTags { open: "<tool_call>", close: Some("</tool_call>") },
        stray_tags: None,
        opening: Opening::Required,
        grouping: Grouping::TagsAroundEach,
        padding: "\n",
        body: CallBody::Object { arguments_key: "arguments" },
        ids: CallIds::OpenAi,
        end_token: None,
    };

    /// `{"name": …, "parameters": …}`
    pub const LLAMA_3: CallFormat = &Self {
        mentions: &["<|start_header_id|>", "\"parameters\""],
        tags: CallTags { open: "<|python_tag|>", close: None },
        stray_tags: None,
        opening: Opening::OptionalAtStart,
        grouping: Grouping::Single,
        padding: "",
        body: CallBody::Object { arguments_key: "parameters" },
        ids: CallIds::OpenAi,
        end_token: Some("<|eom_id|>"),
    };

    /// `[TOOL_CALLS][{"name": …, "arguments": …}, …]`
    pub const MISTRAL_LIST: CallFormat = &Self {
        mentions: &["[TOOL_CALLS]"],
        tags: CallTags { open: "[TOOL_CALLS]", close: None },
        stray_tags: None,
        opening: Opening::Required,
        grouping: Grouping::List,
        padding: "",
        body: CallBody::Object { arguments_key: "arguments" },
        ids: CallIds::Mistral,
        end_token: None,
    };

    /// `[TOOL_CALLS]name[ARGS]{…}`
    pub const MISTRAL_NAMED: CallFormat = &Self {
        mentions: &["[TOOL_CALLS]", "[ARGS]"],
        grouping: Grouping::TagsAroundEach,
        body: CallBody::Named { id_tag: "[CALL_ID]", arguments_tag: "[ARGS]" },
        ..*Self::MISTRAL_LIST
    };

    /// `<|tool_call|>[{"name": …, "arguments": …}, …]`
    pub const GRANITE: CallFormat = &Self {
        mentions: &["<|tool_call|>"],
        tags: CallTags { open: "<|tool_call|>", close: None },
        // Granite 3.1 often spells these out in place of its own token.
        stray_tags: Some(Self::HERMES.tags),
        ids: CallIds::OpenAi,
        ..*Self::MISTRAL_LIST
    };

    /// The taught tags, and then the stray ones.
    pub fn all_tags(&self) -> impl Iterator<Item = CallTags> {
        [self.tags].into_iter().chain(self.stray_tags)
    }

    /// Calls as the model would write them. Each is a tool's name and the JSON of its arguments.
    pub fn write(&self, calls: &[(String, String)]) -> String {
        let bodies = calls.iter().map(|(name, arguments)| self.body.write(name, arguments));
        let CallTags { open, close } = self.tags;
        let open = if self.opening == Opening::Required { open } else { "" };
        let padding = self.padding;
        let enclose = |inner: String| match close {
            Some(close) => format!("{open}{padding}{inner}{padding}{close}"),
            None => format!("{open}{padding}{inner}"),
        };
        match self.grouping {
            Grouping::List => enclose(format!("[{}]", Vec::from_iter(bodies).join(", "))),
            Grouping::Single | Grouping::TagsAroundEach => {
                Vec::from_iter(bodies.map(enclose)).join(padding)
            }
        }
    }
}

impl CallBody {
    pub fn write(self, name: &str, arguments: &str) -> String {
        match self {
            Self::Object { arguments_key } => {
                let name = serde_json::Value::from(name);
                format!(r#"{{"name": {name}, "{arguments_key}": {arguments}}}"#)
            }
            Self::Named { arguments_tag, .. } => format!("{name}{arguments_tag}{arguments}"),
        }
    }
}

pub fn new_call_id(format: Option<CallFormat>) -> String {
    let random = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
    match format.map_or(CallIds::OpenAi, |format| format.ids) {
        CallIds::OpenAi => format!("call_{}", random(24)),
        CallIds::Mistral => random(MISTRAL_ID_LENGTH),
    }
}

/// An id from a client, which may have got it from another model, in a form that suits the template.
pub fn template_call_id(format: Option<CallFormat>, id: &str) -> String {
    let is_mistral_id =
        id.len() == MISTRAL_ID_LENGTH && id.bytes().all(|it| it.is_ascii_alphanumeric());
    if is_mistral_id || format.is_none_or(|format| format.ids != CallIds::Mistral) {
        return id.to_owned();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    format!("{:016x}", hasher.finish())[..MISTRAL_ID_LENGTH].to_owned()
}
