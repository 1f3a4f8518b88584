//! Keeps the operator's own monitor and rule. The chart cannot, since their CRDs may come later.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::apply::{Error, read};
use super::context::Context;
use super::placement::Placer;
use crate::names::Labels;
use crate::problem::Problem;
use crate::render::{Id, Kind, operator_monitor, operator_rule};

const PERIOD: Duration = Duration::from_secs(10);

/// Never returns, if there is a Service to monitor.
pub async fn keep(context: &Context) {
    let Some(name) = context.options.metrics_service.clone() else { return };
    let service = Id { kind: Kind::Service, name };
    loop {
        match timeout(PERIOD, apply(context, &service)).await.map_err(Error::from).flatten() {
            Ok(()) | Err(Error::Problem(Problem::KindUnavailable(_))) => {}
            Err(error) => tracing::warn!(%error, "cannot apply the operator's own monitor or rule"),
        }
        sleep(PERIOD).await;
    }
}

async fn apply(context: &Context, service: &Id) -> Result<(), Error> {
    let Context { client, options, .. } = context;
    let Some(service) = read(client, client.default_namespace(), service).await? else {
        return Ok(());
    };
    let Some(monitor) = operator_monitor(&service.metadata) else { return Ok(()) };
    let placer = Placer::new(context, Labels::new());
    let (labels, _) = placer.place_monitor(monitor).await?;
    let rule = |view| operator_rule(&service.metadata, &options.render, options.own_alerts, view);
    placer.place_rule(rule, &labels).await.map(drop)
}
