//! Keeps prompts from waiting for a pool that has just failed.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(16);

#[derive(Default)]
pub struct Backoff {
    /// Doubles with each failure in a row.
    pause: Duration,
    failed: Option<Instant>,
    closed_until: Option<Instant>,
}

impl Backoff {
    /// After a failure, one prompt in each pause tries the pool.
    pub fn admits(&mut self, now: Instant) -> bool {
        let Some(until) = &mut self.closed_until else { return true };
        let is_over = now >= *until;
        if is_over {
            *until = now + self.pause;
        }
        is_over
    }

    /// The first blocks of an attempt have come. Others need not wait for its end.
    pub fn answered(&mut self, began: Instant) {
        if self.began_after_failure(began) {
            self.closed_until = None;
        }
    }

    pub fn succeeded(&mut self, began: Instant) {
        if self.began_after_failure(began) {
            self.pause = Duration::ZERO;
        }
    }

    /// Returns the pause that starts now, if one does.
    pub fn failed(&mut self, began: Instant, now: Instant) -> Option<Duration> {
        self.began_after_failure(began).then(|| {
            self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            (self.failed, self.closed_until) = (Some(now), Some(now + self.pause));
            self.pause
        })
    }

    /// One fault ends all the transfers that are under way, and counts once.
    fn began_after_failure(&self, began: Instant) -> bool {
        self.failed.is_none_or(|failed| began > failed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_with_one_try_in_each_until_one_succeeds() {
        let start = Instant::now();
        let mut backoff = Backoff::default();
        let at = |tenths: u64| start + Duration::from_millis(100 * tenths);
        let mut tries = Vec::new();
        for now in 0..500 {
            if backoff.admits(at(now)) {
                tries.push(now / 10);
                backoff.failed(at(now), at(now));
            }
        }
        assert_eq!(tries, [0, 1, 3, 7, 15, 31, 47]);

        assert_eq!([630, 631].map(|now| backoff.admits(at(now))), [true, false]);
        backoff.answered(at(630));
        assert_eq!([632, 633].map(|now| backoff.admits(at(now))), [true, true]);
        backoff.succeeded(at(630));
        assert_eq!(backoff.failed(at(632), at(640)), Some(FIRST_PAUSE));
        assert_eq!(backoff.failed(at(633), at(641)), None);
        backoff.answered(at(633));
        assert_eq!([649, 650].map(|now| backoff.admits(at(now))), [false, true]);
    }
}
