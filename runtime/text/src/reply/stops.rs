//! Finds stop strings in a text that arrives in pieces, and holds back what could be the start of one.
//!
//! A special token is no part of a reply's text, yet a stop string may spell one, as `<|im_end|>`
//! does. Each token that is spelt so gets a private-use character as its stand-in. That goes through
//! the parser as text, which keeps it in order with the text around it, and is removed at the end.

use std::borrow::Cow;
use std::sync::Arc;

use inferrum_engine::TokenId;

/// The start of Unicode's last private-use plane, which has far more characters than a request's
/// stop strings can spell tokens.
const FIRST_STAND_IN: char = '\u{100000}';

/// Cuts a text before the stop string that is complete first.
#[derive(Clone, Default)]
pub struct StopStrings {
    /// The choices of a request share them.
    patterns: Arc<[Pattern]>,
    stand_ins: Arc<[(TokenId, char)]>,
    /// The end of the text, while it could be the start of a stop string.
    held: String,
}

struct Pattern {
    /// What to look for.
    text: String,
    /// The stop string that it stands for.
    stop: String,
}

impl StopStrings {
    /// `special_tokens` are those that a stop string may spell, each with its spelling.
    pub fn new<'a>(
        mut stops: Vec<String>,
        special_tokens: impl Iterator<Item = (TokenId, &'a str)>,
    ) -> Self {
        stops.retain(|stop| !stop.is_empty());
        if stops.is_empty() {
            return Self::default();
        }
        let is_spelt = |spelling: &str| stops.iter().any(|stop| stop.contains(spelling));
        let mut spelt: Vec<_> = special_tokens.filter(|(_, spelling)| is_spelt(spelling)).collect();
        // The longest comes first, since one spelling may contain another.
        spelt.sort_by_key(|&(token, spelling)| (usize::MAX - spelling.len(), token));

        let mut patterns = Vec::new();
        for stop in stops {
            let mut text = stop.clone();
            for ((_, spelling), stand_in) in spelt.iter().zip(FIRST_STAND_IN..) {
                text = text.replace(spelling, stand_in.encode_utf8(&mut [0; 4]));
            }
            if text != stop {
                patterns.push(Pattern { text, stop: stop.clone() });
            }
            // A model may also write a special token's spelling in ordinary tokens.
            patterns.push(Pattern { text: stop.clone(), stop });
        }
        let stand_ins = spelt.iter().map(|&(token, _)| token).zip(FIRST_STAND_IN..).collect();
        Self { patterns: patterns.into(), stand_ins, held: String::new() }
    }

    /// The character for a special token that a stop string spells.
    pub fn stand_in(&self, token: TokenId) -> Option<char> {
        self.stand_ins.iter().find(|(other, _)| *other == token).map(|&(_, stand_in)| stand_in)
    }

    /// The text without its stand-ins.
    pub fn visible<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.stand_ins.is_empty() {
            return text.into();
        }
        text.replace(|character| self.stand_ins.iter().any(|it| it.1 == character), "").into()
    }

    /// Returns the text that is now certain, and the stop string that follows it, if one does.
    pub fn push(&mut self, text: &str, is_last: bool) -> (String, Option<String>) {
        let seen = self.held.len();
        self.held.push_str(text);
        let found = self.patterns.iter().filter_map(|Pattern { text, stop }| {
            let from = self.held.ceil_char_boundary((seen + 1).saturating_sub(text.len()));
            let start = from + self.held[from..].find(text.as_str())?;
            Some((start + text.len(), start, stop))
        });
        match found.min() {
            Some((_, start, stop)) => {
                let stop = stop.clone();
                (self.release(start), Some(stop))
            }
            None => (self.pass("", is_last), None),
        }
    }

    /// Like [`Self::push`], but a stop string that ends in this text does not count.
    pub fn pass(&mut self, text: &str, is_last: bool) -> String {
        self.held.push_str(text);
        let may_stop = |&start: &usize| {
            self.patterns.iter().any(|pattern| pattern.text.starts_with(&self.held[start..]))
        };
        let uncertain = self.held.char_indices().map(|(start, _)| start).find(may_stop);
        let certain = uncertain.filter(|_| !is_last).unwrap_or(self.held.len());
        self.release(certain)
    }

    fn release(&mut self, bytes: usize) -> String {
        let text = self.visible(&self.held[..bytes]).into_owned();
        self.held.drain(..bytes);
        text
    }
}

#[cfg(test)]
mod tests {
    use std::iter::empty;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn text_is_held_no_longer_than_it_could_be_a_stop() {
        let mut stops = StopStrings::new(vec!["abc".to_owned()], empty());
        let texts = ["xa", "b", "xab"].map(|piece| stops.push(piece, false).0);
        assert_eq!(texts, ["x", "", "abx"]);
        assert_eq!(stops.push("", true), ("ab".to_owned(), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn text_in_pieces_stops_where_it_would_letter_by_letter(
            pieces in prop::collection::vec("[abé]{0,4}", 1..10),
            stops in prop::collection::vec("[abé]{1,5}", 0..3),
        ) {
            let mut wanted = (String::new(), None);
            for letter in pieces.concat().chars() {
                wanted.0.push(letter);
                let ending = stops.iter().filter(|stop| wanted.0.ends_with(stop.as_str()));
                if let Some(stop) = ending.max_by_key(|stop| stop.len()) {
                    wanted = (wanted.0[..wanted.0.len() - stop.len()].to_owned(), Some(stop.clone()));
                    break;
                }
            }
            let mut filter = StopStrings::new(stops, empty());
            let mut got = (String::new(), None);
            for (index, piece) in pieces.iter().enumerate() {
                let (text, stop) = filter.push(piece, index + 1 == pieces.len());
                got = (got.0 + &text, stop);
                if got.1.is_some() {
                    break;
                }
            }
            prop_assert_eq!(got, wanted);
        }
    }
}
