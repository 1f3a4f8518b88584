//! Who holds how much of one budget, and who pays when it runs out. It has no I/O and no lock.

use std::collections::BTreeMap;

/// `H` names a holder, and sorts older holders first.
pub struct Ledger<H> {
    capacity: usize,
    used: usize,
    /// None of the amounts is zero.
    held: BTreeMap<H, usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict<H> {
    Granted,
    /// Granted, and this other holder has lost all that it held.
    Evict(H),
    /// Nothing has changed: there is no room, and nobody holds more than was asked for.
    Refused,
}

impl<H: Ord + Clone> Ledger<H> {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, used: 0, held: BTreeMap::new() }
    }

    /// Raises what `holder` has to `amount`. If that does not fit, the largest holder pays, and of
    /// equally large ones the youngest. One is always enough, since it held more than `amount`.
    pub fn grow(&mut self, holder: &H, amount: usize) -> Verdict<H> {
        let held = self.held_by(holder);
        if amount <= held {
            return Verdict::Granted;
        }
        let mut verdict = Verdict::Granted;
        if amount - held > self.capacity - self.used {
            let largest = self.held.iter().max_by_key(|&(other, held)| (held, other));
            let Some((largest, _)) = largest.filter(|&(_, &held)| held > amount) else {
                return Verdict::Refused;
            };
            let largest = largest.clone();
            self.shrink(&largest, 0);
            verdict = Verdict::Evict(largest);
        }
        self.used += amount - held;
        self.held.insert(holder.clone(), amount);
        verdict
    }

    /// Lowers what `holder` has to `amount`, if it has more.
    pub fn shrink(&mut self, holder: &H, amount: usize) {
        let Some(held) = self.held.get_mut(holder).filter(|held| **held > amount) else { return };
        self.used -= *held - amount;
        *held = amount;
        if amount == 0 {
            self.held.remove(holder);
        }
    }

    fn held_by(&self, holder: &H) -> usize {
        self.held.get(holder).copied().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const HOLDERS: usize = 8;

    #[test]
    fn in_random_histories_the_capacity_holds_and_only_the_largest_holder_pays() {
        let mut evictions = 0;
        let mut refusals = 0;
        for seed in 0..500 {
            let random = &mut StdRng::seed_from_u64(seed);
            let capacity = random.random_range(1..100);
            let mut ledger = Ledger::new(capacity);
            let mut expected = [0; HOLDERS];
            for _ in 0..200 {
                let holder = random.random_range(0..HOLDERS);
                let amount = random.random_range(0..=capacity + 5) / random.random_range(1..5);
                let before = expected;
                if random.random_bool(0.3) {
                    ledger.shrink(&holder, amount);
                    expected[holder] = before[holder].min(amount);
                } else {
                    expected[holder] = before[holder].max(amount);
                    let fits = expected.iter().sum::<usize>() <= capacity;
                    let most = expected.into_iter().max().unwrap();
                    match ledger.grow(&holder, amount) {
                        Verdict::Granted => assert!(fits, "seed {seed}"),
                        Verdict::Refused => {
                            assert!(!fits && amount == most, "seed {seed}");
                            expected = before;
                            refusals += 1;
                        }
                        Verdict::Evict(victim) => {
                            assert!(!fits && amount < most, "seed {seed}");
                            let youngest = before.iter().rposition(|&held| held == most);
                            assert_eq!(Some(victim), youngest, "seed {seed}");
                            expected[victim] = 0;
                            evictions += 1;
                        }
                    }
                }
                assert_eq!(
                    std::array::from_fn(|one| ledger.held_by(&one)),
                    expected,
                    "seed {seed}"
                );
                assert_eq!(ledger.used, expected.iter().sum::<usize>(), "seed {seed}");
                assert!(ledger.used <= capacity, "seed {seed}");
            }
            (0..HOLDERS).for_each(|holder| ledger.shrink(&holder, 0));
            assert!(ledger.used == 0 && ledger.held.is_empty(), "seed {seed}");
        }
        assert!(evictions > 1000 && refusals > 1000, "{evictions} evictions, {refusals} refusals");
    }
}
