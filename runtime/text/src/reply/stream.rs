//! Holds the bytes of a character back until it is whole, so that a stream never has to retract any.

/// Decodes bytes that arrive in pieces, exactly as `String::from_utf8_lossy` would all at once.
#[derive(Clone, Default)]
pub struct Utf8Stream {
    /// The start of a character whose rest has not arrived.
    held: Vec<u8>,
}

impl Utf8Stream {
    pub fn push(&mut self, bytes: &[u8], is_last: bool) -> String {
        self.held.extend_from_slice(bytes);
        let tail = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let certain = self.held.len() - if may_continue && !is_last { tail.len() } else { 0 };
        String::from_utf8_lossy(self.held.drain(..certain).as_slice()).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            ..Default::default()
        })]

        #[test]
        fn bytes_in_pieces_decode_like_bytes_in_one(pieces in prop::collection::vec(
            prop::collection::vec(prop::sample::select(&b"a\xc3\xa9\xe4\xb8\xf0\x9f\xff"[..]), 0..4),
            1..10,
        )) {
            let mut stream = Utf8Stream::default();
            let push = |(index, piece): (usize, &Vec<u8>)| stream.push(piece, index + 1 == pieces.len());
            let streamed: String = pieces.iter().enumerate().map(push).collect();
            prop_assert_eq!(streamed, String::from_utf8_lossy(&pieces.concat()).into_owned());
        }
    }
}
