//! The end of a server's life: it finishes its requests, and lets their counts be scraped. The port
//! stays open meanwhile, and newcomers get a 503 to retry.

use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::api::App;

const POLL: Duration = Duration::from_millis(20);

/// Requests that are still in flight after `limit` end with an error.
pub async fn drain(app: &App, limit: Duration) {
    app.connections.start_draining();
    info!("draining {} requests, for up to {} s", app.requests.len(), limit.as_secs());
    let deadline = tokio::time::Instant::now() + limit;
    while timeout_at(deadline, until(|| is_idle(app))).await.is_ok() {
        final_scrape(app).await;
        // A connection from before the drain may have sent its one last request meanwhile.
        if is_idle(app) {
            return;
        }
    }
    warn!("ending {} unfinished requests", app.requests.len());
    app.stop_engine();
    final_scrape(app).await;
}

fn is_idle(app: &App) -> bool {
    app.requests.is_empty() && !app.connections.expect_a_request()
}

/// Waits until each recent scraper has come once more.
async fn final_scrape(app: &App) {
    let since = Instant::now();
    let scrapers = app.recent_scrapers();
    if scrapers.is_empty() {
        return;
    }
    let seconds = app.final_scrape_timeout.as_secs();
    info!("waiting up to {seconds} s for {} scrapers to come once more", scrapers.len());
    let awaited = || scrapers.iter().filter(|it| !app.metrics.scrapers.is_up_to_date(it, since));
    if timeout(app.final_scrape_timeout, until(|| awaited().next().is_none())).await.is_err() {
        let addresses: Vec<_> = awaited().map(|scraper| scraper.address).collect();
        warn!("no scrape came from {addresses:?} in {seconds} s (--final-scrape-timeout)");
    }
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(POLL).await;
    }
}
