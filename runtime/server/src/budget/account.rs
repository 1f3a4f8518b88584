//! The ledgers of the whole server, and each request's account with them.

use std::cmp::Ordering;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tokio_util::sync::CancellationToken;

use super::ledger::{Ledger, Verdict};
use super::resource::{OverBudget, Resource};

pub struct Budgets {
    /// One for each [`Resource`].
    budgets: [Budget; Resource::ALL.len()],
    next_id: AtomicU64,
}

struct Budget {
    capacity: usize,
    ledger: Mutex<Ledger<Account>>,
}

impl Budgets {
    pub fn new(capacity: impl Fn(Resource) -> usize) -> Self {
        let budgets = Resource::ALL.map(|resource| {
            let capacity = capacity(resource);
            Budget { capacity, ledger: Mutex::new(Ledger::new(capacity)) }
        });
        Self { budgets, next_id: AtomicU64::new(0) }
    }

    /// `on_eviction` is called at most once, on any thread.
    pub fn open(self: &Arc<Self>, on_eviction: impl Fn() + Send + Sync + 'static) -> Account {
        Account(Arc::new(State {
            id: self.next_id.fetch_add(1, Relaxed),
            budgets: Arc::clone(self),
            held: Default::default(),
            end: OnceLock::new(),
            ended: CancellationToken::new(),
            on_eviction: Box::new(on_eviction),
        }))
    }
}

/// One request's. Whatever works for the request watches [`ended`](Self::ended), and drops its
/// charges then.
#[derive(Clone)]
pub struct Account(Arc<State>);

struct State {
    id: u64,
    budgets: Arc<Budgets>,
    /// The sum of its charges for each [`Resource`]. Within the free allowance a charge changes
    /// only this, so the tokens of a client that keeps up take no lock.
    held: [AtomicUsize; Resource::ALL.len()],
    end: OnceLock<End>,
    ended: CancellationToken,
    on_eviction: Box<dyn Fn() + Send + Sync>,
}

#[derive(Clone, Copy)]
enum End {
    Closed,
    Evicted(OverBudget),
}

impl Account {
    /// If the budget has run out, either a larger holder is evicted or this account is.
    ///
    /// An amount that is larger than the whole budget is charged as the whole, since a retry could
    /// otherwise never succeed.
    pub fn charge(&self, resource: Resource, amount: usize) -> Result<Charge, OverBudget> {
        let mut charge = Charge { account: self.clone(), resource, amount: 0 };
        charge.resize(amount)?;
        Ok(charge)
    }

    /// The reply has been sent, or the client has left.
    pub fn close(&self) {
        _ = self.0.end.set(End::Closed);
        self.0.ended.cancel();
    }

    /// Returns once the account is closed or evicted.
    pub async fn ended(&self) {
        self.0.ended.cancelled().await;
    }

    pub fn has_ended(&self) -> bool {
        self.0.end.get().is_some()
    }

    pub fn eviction(&self) -> Option<OverBudget> {
        match self.0.end.get()? {
            End::Closed => None,
            End::Evicted(cause) => Some(*cause),
        }
    }

    /// Drops `work` if the account is evicted before that is done.
    pub async fn unless_evicted<T>(&self, work: impl Future<Output = T>) -> Result<T, OverBudget> {
        let evicted = async {
            self.ended().await;
            self.eviction()
        };
        tokio::select! {
            biased;
            Some(cause) = evicted => Err(cause),
            output = work => Ok(output),
        }
    }

    fn evict(&self, cause: OverBudget) {
        if self.0.end.set(End::Evicted(cause)).is_ok() {
            (self.0.on_eviction)();
            self.0.ended.cancel();
        }
    }

    fn budget(&self, resource: Resource) -> &Budget {
        &self.0.budgets.budgets[resource as usize]
    }

    fn ledger(&self, resource: Resource) -> MutexGuard<'_, Ledger<Self>> {
        self.budget(resource).ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The caller releases `amount` later, even if this fails.
    fn acquire(&self, resource: Resource, amount: usize) -> Result<(), OverBudget> {
        let held = &self.0.held[resource as usize];
        if resource.counted(held.fetch_add(amount, Relaxed) + amount) == 0 {
            return Ok(());
        }
        let mut ledger = self.ledger(resource);
        // An account that has ended must not evict another.
        if self.has_ended() {
            return Err(self.eviction().unwrap_or(OverBudget(resource)));
        }
        // The sum is read again under the lock, since other threads change it too.
        match ledger.grow(self, resource.counted(held.load(Relaxed))) {
            Verdict::Granted => Ok(()),
            Verdict::Evict(largest) => {
                largest.evict(OverBudget(resource));
                Ok(())
            }
            Verdict::Refused => {
                self.evict(OverBudget(resource));
                ledger.shrink(self, 0);
                Err(OverBudget(resource))
            }
        }
    }

    fn release(&self, resource: Resource, amount: usize) {
        let held = &self.0.held[resource as usize];
        if resource.counted(held.fetch_sub(amount, Relaxed)) > 0 {
            let mut ledger = self.ledger(resource);
            ledger.shrink(self, resource.counted(held.load(Relaxed)));
        }
    }
}

/// Older accounts sort first.
impl Ord for Account {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.id.cmp(&other.0.id)
    }
}

impl PartialOrd for Account {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Account {
    fn eq(&self, other: &Self) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for Account {}

/// Some of a resource, which its account holds until this is dropped.
pub struct Charge {
    account: Account,
    resource: Resource,
    amount: usize,
}

impl Charge {
    /// Growing follows the rules of [`Account::charge`].
    pub fn resize(&mut self, amount: usize) -> Result<(), OverBudget> {
        let amount = amount.min(self.account.budget(self.resource).capacity);
        let before = std::mem::replace(&mut self.amount, amount);
        match amount.cmp(&before) {
            Ordering::Greater => return self.account.acquire(self.resource, amount - before),
            Ordering::Less => self.account.release(self.resource, before - amount),
            Ordering::Equal => {}
        }
        Ok(())
    }

    pub fn add(&mut self, amount: usize) -> Result<(), OverBudget> {
        self.resize(self.amount + amount)
    }

    /// Moves `amount`, or all that is left, to a charge of its own.
    pub fn split(&mut self, amount: usize) -> Self {
        let amount = amount.min(self.amount);
        self.amount -= amount;
        Self { account: self.account.clone(), resource: self.resource, amount }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        _ = self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;

    use futures_util::FutureExt;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn the_largest_holder_is_told_of_its_eviction_and_can_evict_nobody_in_turn() {
        let budgets = Arc::new(Budgets::new(|_| 16 * MIB));
        let is_told = Arc::new(AtomicBool::new(false));
        let told = Arc::clone(&is_told);
        let large = budgets.open(move || told.store(true, Relaxed));
        let small = budgets.open(|| ());
        let full = OverBudget(Resource::QueuedBytes);

        let oversized = large.charge(Resource::QueuedBytes, 100 * MIB).unwrap();
        let _held = small.charge(Resource::QueuedBytes, 15 * MIB).unwrap();
        assert!(is_told.load(Relaxed));
        assert_eq!(large.unless_evicted(async {}).now_or_never(), Some(Err(full)));
        drop(oversized);
        assert_eq!(large.charge(Resource::QueuedBytes, 2 * MIB).err(), Some(full));
        assert_eq!(small.eviction(), None);
    }

    #[test]
    fn charges_from_many_threads_leave_nothing_behind() {
        let budgets = Arc::new(Budgets::new(|_| 16 * MIB));
        let account = budgets.open(|| ());
        std::thread::scope(|scope| {
            for seed in 0..4 {
                let account = &account;
                scope.spawn(move || {
                    let random = &mut StdRng::seed_from_u64(seed);
                    for _ in 0..5000 {
                        let mut amount = || random.random_range(0..100_000);
                        let mut charge = account.charge(Resource::QueuedBytes, amount()).unwrap();
                        let _part = charge.split(amount());
                        charge.resize(amount()).unwrap();
                    }
                });
            }
        });
        // The ledger keeps a clone of each account that holds something.
        assert_eq!(Arc::strong_count(&account.0), 1);
    }
}
