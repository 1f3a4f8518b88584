//! A cache that is bounded in bytes, and drops the least recently used entry first.

use std::hash::Hash;

use indexmap::IndexMap;

pub struct Cache<K, V> {
    /// Each value with its size. The one that was used last comes last.
    entries: IndexMap<K, (V, usize)>,
    bytes: usize,
    max_bytes: usize,
}

impl<K: Hash + Eq, V: Clone> Cache<K, V> {
    pub fn new(max_bytes: usize) -> Self {
        Self { entries: IndexMap::new(), bytes: 0, max_bytes }
    }

    pub fn get(&mut self, key: &K) -> Option<V> {
        let (index, _, (value, _)) = self.entries.get_full(key)?;
        let value = value.clone();
        self.entries.move_index(index, self.entries.len() - 1);
        Some(value)
    }

    /// A value that would take more than a quarter of the room is not kept, so that one request
    /// cannot empty the cache.
    pub fn insert(&mut self, key: K, value: V, bytes: usize) {
        if bytes > self.max_bytes / 4 || self.entries.contains_key(&key) {
            return;
        }
        self.entries.insert(key, (value, bytes));
        self.bytes += bytes;
        while self.bytes > self.max_bytes
            && let Some((_, (_, freed))) = self.entries.shift_remove_index(0)
        {
            self.bytes -= freed;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_keeps_the_most_recently_used_entries_that_fit() {
        let mut cache = Cache::new(100);
        (0..4).for_each(|key| cache.insert(key, key, 25));
        assert_eq!(cache.get(&0), Some(0));
        cache.insert(4, 4, 1);
        cache.insert(5, 5, 26);
        let kept = [0, 1, 2, 3, 4, 5].map(|key| cache.get(&key).is_some());
        assert_eq!(kept, [true, false, true, true, true, false]);
    }
}
