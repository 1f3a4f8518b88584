//! How long a hub that has refused a request asks its client to wait.

use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

/// For a 429 that does not say how long to wait.
const DEFAULT_WAIT_SECONDS: u64 = 30;

pub fn requested_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    let retry_after = headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let seconds = match status {
        StatusCode::TOO_MANY_REQUESTS => {
            seconds_until_reset(headers).or(retry_after).unwrap_or(DEFAULT_WAIT_SECONDS)
        }
        _ => retry_after?,
    };
    Some(Duration::from_secs(seconds))
}

/// Reads `RateLimit: "resolvers";r=0;t=200`, in which `r` requests remain for `t` seconds. The hub
/// sends it with every answer, so only a quota that is used up explains a 429.
fn seconds_until_reset(headers: &HeaderMap) -> Option<u64> {
    let values = headers.get_all("ratelimit").into_iter().filter_map(|value| value.to_str().ok());
    let quotas = values.flat_map(|value| value.split(','));
    let used_up = quotas.filter(|quota| parameter(quota, "r") == Some(0));
    let longest = used_up.filter_map(|quota| parameter(quota, "t")).max()?;
    // The extra second allows for the hub's rounding.
    Some(longest.saturating_add(1))
}

fn parameter(quota: &str, name: &str) -> Option<u64> {
    let mut parameters = quota.split(';').filter_map(|parameter| parameter.split_once('='));
    parameters.find(|(key, _)| key.trim() == name)?.1.trim().parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_used_up_quota_sets_the_wait_and_retry_after_does_otherwise() {
        for (status, rate_limit, retry_after, seconds) in [
            (429, r#""resolvers";r=0;t=200"#, "", Some(201)),
            (429, r#""resolvers"; r = 0; t = 200"#, "7", Some(201)),
            (429, r#""api";r=0;t=9, "pages";r=4;t=300, "resolvers";t=50;r=0"#, "", Some(51)),
            (429, r#""api";r=0;t=18446744073709551615"#, "", Some(u64::MAX)),
            (429, r#""resolvers";r=12;t=200"#, "7", Some(7)),
            (429, r#""resolvers";r=12;t=200"#, "", Some(30)),
            (429, "r=0;t=soon", "Wed, 21 Oct 2026 07:28:00 GMT", Some(30)),
            (503, r#""resolvers";r=0;t=200"#, "90", Some(90)),
            (503, r#""resolvers";r=0;t=200"#, "", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("ratelimit", rate_limit.parse().unwrap());
            headers.insert(RETRY_AFTER, retry_after.parse().unwrap());
            let wait = requested_wait(StatusCode::from_u16(status).unwrap(), &headers);
            assert_eq!(wait, seconds.map(Duration::from_secs), "{status} {headers:?}");
        }
    }
}
