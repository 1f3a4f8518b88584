//! Who scrapes this server, and whether they have seen its last counts.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::HeaderValue;

/// `/metrics` needs no key, so the table is bounded. Past this, the longest absent is forgotten.
const MAX_SCRAPERS: usize = 64;

/// Not a connection, since a scraper may open a new one each time.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Scraper {
    pub address: IpAddr,
    pub user_agent: Option<HeaderValue>,
}

/// The start of a scrape. It has at least the requests that had been served by then.
#[derive(Clone, Copy)]
pub struct Scrape {
    at: Instant,
    served: u64,
}

#[derive(Default)]
pub struct Scrapers {
    last_scrapes: Mutex<HashMap<Scraper, Scrape>>,
    /// The requests that reached the engine and have been counted.
    served: AtomicU64,
}

impl Scrapers {
    pub(super) fn count_served(&self) {
        self.served.fetch_add(1, Ordering::SeqCst);
    }

    pub fn start_scrape(&self) -> Scrape {
        Scrape { at: Instant::now(), served: self.served.load(Ordering::SeqCst) }
    }

    pub fn finish_scrape(&self, scraper: Scraper, scrape: Scrape) {
        let mut last_scrapes = self.last_scrapes();
        last_scrapes.insert(scraper, scrape);
        if last_scrapes.len() > MAX_SCRAPERS {
            let oldest = last_scrapes.values().map(|scrape| scrape.at).min();
            last_scrapes.retain(|_, scrape| Some(scrape.at) != oldest);
        }
    }

    /// Those that have come within `span`.
    pub fn recent(&self, span: Duration) -> Vec<Scraper> {
        let last_scrapes = self.last_scrapes();
        let recent = last_scrapes.iter().filter(|(_, scrape)| scrape.at.elapsed() <= span);
        recent.map(|(scraper, _)| scraper.clone()).collect()
    }

    /// Whether it has come after `since`, and no request has been served after that.
    pub fn is_up_to_date(&self, scraper: &Scraper, since: Instant) -> bool {
        let served = self.served.load(Ordering::SeqCst);
        let last_scrape = self.last_scrapes().get(scraper).copied();
        last_scrape.is_none_or(|scrape| scrape.at >= since && scrape.served == served)
    }

    fn last_scrapes(&self) -> MutexGuard<'_, HashMap<Scraper, Scrape>> {
        self.last_scrapes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
