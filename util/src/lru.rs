//! A cache that is bounded by the size of its values.

use std::borrow::Borrow;
use std::hash::{Hash, RandomState};

use hashlink::LinkedHashMap;

/// Drops its least recently used entries to stay within a budget of bytes.
#[derive(Debug)]
pub struct LruCache<K, V> {
    /// The least recently used first, each with its size in bytes.
    entries: LinkedHashMap<K, (V, u64), RandomState>,
    size_bytes: u64,
    budget_bytes: u64,
    max_entries: usize,
}

impl<K: Hash + Eq, V> LruCache<K, V> {
    /// An empty cache.
    pub fn new(budget_bytes: u64) -> Self {
        Self { entries: LinkedHashMap::default(), size_bytes: 0, budget_bytes, max_entries: usize::MAX }
    }

    /// Bounds the number of entries too.
    pub fn with_max_entries(self, max_entries: usize) -> Self {
        Self { max_entries, ..self }
    }

    /// Whether `key` is here. This does not count as a use.
    pub fn contains<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.entries.contains_key(key)
    }

    /// The value of `key`, which becomes the most recently used.
    pub fn get<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<&V>
    where
        K: Borrow<Q>,
    {
        self.entries.to_back(key).map(|(value, _)| &*value)
    }

    /// Replaces the value of `key`. A value over the whole budget is dropped, and displaces no other key.
    pub fn insert(&mut self, key: K, value: V, size_bytes: u64) {
        self.remove(&key);
        if size_bytes > self.budget_bytes {
            return;
        }
        while (self.size_bytes > self.budget_bytes - size_bytes || self.entries.len() >= self.max_entries)
            && let Some((_, (_, evicted_bytes))) = self.entries.pop_front()
        {
            self.size_bytes -= evicted_bytes;
        }
        self.size_bytes += size_bytes;
        self.entries.insert(key, (value, size_bytes));
    }

    /// Takes the value of `key` out.
    pub fn remove<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let (value, size_bytes) = self.entries.remove(key)?;
        self.size_bytes -= size_bytes;
        Some(value)
    }

    /// Drops the entries that `keep` refuses.
    pub fn retain(&mut self, mut keep: impl FnMut(&K, &V) -> bool) {
        self.entries.retain(|key, (value, _)| keep(key, value));
        self.size_bytes = self.entries.values().map(|(_, size_bytes)| size_bytes).sum();
    }

    /// Drops every entry.
    pub fn clear(&mut self) {
        self.entries.clear();
        self.size_bytes = 0;
    }

    /// The entries, the least recently used first. This does not count as a use.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> {
        self.entries.iter().map(|(key, (value, _))| (key, value))
    }

    /// The sum of the entries' sizes.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(cache: &LruCache<char, ()>) -> String {
        cache.iter().map(|(key, ())| key).collect()
    }

    #[test]
    fn the_least_recently_used_goes_first_and_one_over_the_budget_displaces_nothing() {
        let mut cache = LruCache::new(20);
        cache.insert('a', (), 10);
        cache.insert('b', (), 10);
        cache.get(&'a').unwrap();
        assert!(cache.contains(&'b'));
        cache.insert('c', (), 10);
        cache.insert('d', (), 21);
        assert_eq!(keys(&cache), "ac");
    }

    #[test]
    fn the_size_follows_every_change() {
        let mut cache = LruCache::new(100).with_max_entries(3);
        for (key, size_bytes) in [('a', 1), ('b', 2), ('c', 4), ('d', 8), ('c', 16)] {
            cache.insert(key, (), size_bytes);
        }
        assert_eq!(keys(&cache), "bdc");
        assert_eq!(cache.size_bytes(), 26);
        cache.remove(&'d').unwrap();
        assert_eq!(cache.size_bytes(), 18);
        cache.retain(|&key, ()| key != 'b');
        assert_eq!(cache.size_bytes(), 16);
        cache.clear();
        assert_eq!(cache.size_bytes(), 0);
    }
}
