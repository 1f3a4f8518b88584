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

use crate::selection::Discovery;

/// How long an answer is trusted. A missing right is the one that someone is about to change.
const ALLOWED_FOR: Duration = Duration::from_secs(600);
const DENIED_FOR: Duration = Duration::from_secs(20);

/// By the account and the namespace.
#[derive(Default)]
pub struct AccessReviews(Mutex<HashMap<(Discovery, String), Answer>>);

struct Answer {
    missing_right: Option<String>,
    expires: Instant,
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
        if let Some(answer) = self.answers().get(&key).filter(|it| it.expires > Instant::now()) {
            return Ok(answer.missing_right.clone());
        }
        let missing_right = review(client, discovery, namespace).await?;
        let now = Instant::now();
        let expires = now + if missing_right.is_some() { DENIED_FOR } else { ALLOWED_FOR };
        let mut answers = self.answers();
        answers.retain(|_, answer| answer.expires > now);
        answers.insert(key, Answer { missing_right: missing_right.clone(), expires });
        Ok(missing_right)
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
