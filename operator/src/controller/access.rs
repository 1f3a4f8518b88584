//! Asks the API server whether a Prometheus may discover the pods of a namespace.
//!
//! A SubjectAccessReview is sent like a write, but stores nothing.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{sleep, timeout};

use crate::selection::Discovery;

/// How long a granted right is trusted.
const ALLOWED_FOR: Duration = Duration::from_secs(600);
/// A missing right is the one that someone is about to grant, so it is asked about this often.
const RECHECK_PERIOD: Duration = Duration::from_secs(20);
/// That ends when no service has needed the answer for this long, which is two resyncs.
const RECHECK_FOR: Duration = Duration::from_secs(1200);

/// By the account and the namespace.
#[derive(Default)]
pub struct AccessReviews(Mutex<HashMap<(Discovery, String), Answer>>);

struct Answer {
    missing_right: Option<String>,
    expires: Instant,
}

impl Answer {
    fn new(missing_right: Option<String>) -> Self {
        let lifetime = if missing_right.is_some() { RECHECK_FOR } else { ALLOWED_FOR };
        Self { missing_right, expires: Instant::now() + lifetime }
    }
}

impl AccessReviews {
    /// The rights that are missing, as a clause about the Prometheus.
    pub async fn missing_right(
        &self,
        client: &Client,
        discovery: &Discovery,
        namespace: &str,
    ) -> kube::Result<Option<String>> {
        let key = (discovery.clone(), namespace.to_owned());
        if let Some(answer) = self.answers().get_mut(&key) {
            if answer.missing_right.is_some() {
                answer.expires = Instant::now() + RECHECK_FOR;
            }
            return Ok(answer.missing_right.clone());
        }
        let missing_right = review(client, discovery, namespace).await?;
        self.answers().insert(key, Answer::new(missing_right.clone()));
        Ok(missing_right)
    }

    /// Forgets old answers, asks again about missing rights, and reports each namespace whose
    /// answer has changed. Never returns.
    pub async fn follow(&self, client: &Client, changed: impl Fn(&str)) {
        loop {
            sleep(RECHECK_PERIOD).await;
            self.answers().retain(|_, answer| answer.expires > Instant::now());
            let denied: Vec<_> = (self.answers().iter())
                .filter_map(|(key, answer)| Some((key.clone(), answer.missing_right.clone()?)))
                .collect();
            for (key, before) in denied {
                let (discovery, namespace) = &key;
                // After a failure, the earlier answer stands until the next round.
                let reviewed = timeout(RECHECK_PERIOD, review(client, discovery, namespace)).await;
                if let Ok(Ok(missing_right)) = reviewed
                    && missing_right != Some(before)
                {
                    self.answers().insert(key.clone(), Answer::new(missing_right));
                    changed(namespace);
                }
            }
        }
    }

    fn answers(&self) -> MutexGuard<'_, HashMap<(Discovery, String), Answer>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn review(
    client: &Client,
    discovery: &Discovery,
    namespace: &str,
) -> kube::Result<Option<String>> {
    let Discovery { namespace: home, account, uses_endpoint_slices } = discovery;
    let endpoints = match uses_endpoint_slices {
        true => ("discovery.k8s.io", "endpointslices"),
        false => ("", "endpoints"),
    };
    let groups = vec![
        "system:authenticated".to_owned(),
        "system:serviceaccounts".to_owned(),
        format!("system:serviceaccounts:{home}"),
    ];
    let reviews = Api::<SubjectAccessReview>::all(client.clone());
    let mut missing = Vec::new();
    for (group, resource) in [("", "pods"), ("", "services"), endpoints] {
        let spec = SubjectAccessReviewSpec {
            user: Some(format!("system:serviceaccount:{home}:{account}")),
            groups: Some(groups.clone()),
            resource_attributes: Some(ResourceAttributes {
                verb: Some("list".to_owned()),
                group: Some(group.to_owned()),
                resource: Some(resource.to_owned()),
                namespace: Some(namespace.to_owned()),
                ..ResourceAttributes::default()
            }),
            ..SubjectAccessReviewSpec::default()
        };
        let question = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let answer = reviews.create(&PostParams::default(), &question).await?;
        if !answer.status.is_some_and(|status| status.allowed) {
            missing.push(resource);
        }
    }
    Ok((!missing.is_empty()).then(|| {
        format!(
            "its ServiceAccount {home}/{account} may not list {} in {namespace}: bind it to a Role \
             there that may get, list and watch them",
            missing.join(", ")
        )
    }))
}
