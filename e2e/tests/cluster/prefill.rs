//! Prompts through a prefill pool, and without it when it goes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::support::{
    Namespace, Prometheus, SERVING, agent, assert_none_failed, during, eventually, get, stream,
    tiny,
};

pub const REMOTE: &str = r#"inferrum_remote_prefills_total{outcome="success"}"#;
pub const FALLBACKS: &str = r#"inferrum_remote_prefills_total{outcome="fallback"}"#;

/// About 600 of the tiny model's tokens, which are bytes. No cache has their first block.
pub fn long_prompt() -> String {
    static ASKED: AtomicUsize = AtomicUsize::new(0);
    let number = ASKED.fetch_add(1, Ordering::Relaxed);
    format!("{number} {}", "and so on ".repeat(60))
}

fn ask_at_length(url: &str) -> Result<(), String> {
    stream(&agent(), url, &long_prompt(), 4)
}

/// For a pod, or for a service with one serving pod.
pub fn counted(url: &str, series: &str) -> f64 {
    let metrics = get(&format!("{url}/metrics"));
    let value = metrics.lines().find_map(|line| line.strip_prefix(series));
    value.unwrap().trim().parse().unwrap()
}

/// Nodes learn of the pool's pods a moment after the operator does, and a serving pod that has
/// fallen back leaves the pool alone for a while. Returns the number of requests that it sent.
fn await_remote_prefill(url: &str) -> usize {
    let (before, mut sent) = (counted(url, REMOTE), 0);
    let goes_through = || {
        ask_at_length(url).unwrap();
        sent += 1;
        counted(url, REMOTE) > before
    };
    eventually(goes_through, true);
    sent
}

fn endpoints(ns: &Namespace, service: &str) -> Vec<String> {
    let names = ns.kubectl(&format!(
        "get endpointslices -l kubernetes.io/service-name={service} -o jsonpath={{..targetRef.name}}"
    ));
    let mut names: Vec<_> = names.split_whitespace().map(str::to_owned).collect();
    // Each is listed for both address families.
    names.sort();
    names.dedup();
    names
}

#[test]
fn long_prompts_spread_over_the_pool_and_each_request_counts_once() {
    let ns = Namespace::new("pool");
    ns.apply("chat", tiny(json!({"prefill": {"replicas": 2}, "monitoring": {"interval": "1s"}})));
    assert_eq!(
        ns.await_condition("chat", SERVING),
        "1 of 1 pods are ready; prefill pool: 2 of 2 pods are ready"
    );
    ns.await_condition("chat", "MetricsExported=True/Selected");
    let [serving, pool] = ["serve", "prefill"].map(|role| ns.role_pod_names("chat", role));
    assert_eq!([serving.len(), pool.len()], [1, 2]);
    eventually(|| endpoints(&ns, "chat-prefill-31e06f7d89"), pool);
    assert_eq!(endpoints(&ns, "chat"), serving);
    let scale = ns.get("infs/chat --subresource scale")["status"].take();
    assert_eq!(scale["replicas"], 1);
    let selected = format!("get pods -o name -l {}", scale["selector"].as_str().unwrap());
    assert_eq!(ns.kubectl(&selected), format!("pod/{}", serving[0]));

    let prometheus = Prometheus::start(ns.name, "chat");
    eventually(|| prometheus.value(r#"sum(up{inferenceservice="chat",role="prefill"})"#), Ok(2.0));
    let url = ns.url("chat");
    let warm_ups = await_remote_prefill(&url);
    let [remote, fallbacks] = [REMOTE, FALLBACKS].map(|series| counted(&url, series));
    // Each connection picks a pod at random, so all pick the same once in 2^29 runs.
    let long = 30;
    (0..long).for_each(|_| ask_at_length(&url).unwrap());
    stream(&agent(), &url, "Too short for the pool", 4).unwrap();

    let sent = (warm_ups + long + 1) as f64;
    for (query, expected) in [
        (&*format!("sum({REMOTE})"), remote + long as f64),
        (&format!("sum({FALLBACKS})"), fallbacks),
        (r#"count(vllm:iteration_tokens_total_sum{role="prefill"} > 500)"#, 2.0),
        ("sum(inferrum_requests_total)", sent),
        ("sum(vllm:request_success_total)", sent),
        ("sum(vllm:time_to_first_token_seconds_count)", sent),
        ("sum(vllm:generation_tokens_total)", 4.0 * sent),
        ("sum(inferrum_prompt_tokenizations_total)", sent),
    ] {
        eventually(|| (query, prometheus.value(query)), (query, Ok(expected)));
    }
}

#[test]
fn no_request_fails_when_the_pools_pod_is_deleted_or_the_pool_removed() {
    let ns = Namespace::exclusive("pool-loss");
    ns.apply("chat", tiny(json!({"prefill": {}})));
    ns.await_condition("chat", SERVING);
    let (url, serving) = (ns.url("chat"), ns.role_pod_names("chat", "serve"));
    await_remote_prefill(&url);

    let disruptions = || {
        // With no new pod allowed, the pool stays away for as long as the test needs.
        ns.kubectl("create quota none --hard pods=0");
        let fallbacks = counted(&url, FALLBACKS);
        ns.kubectl("delete pods --selector serving.inferrum.dev/role=prefill --now");
        eventually(|| counted(&url, FALLBACKS) > fallbacks, true);
        let message = ns.await_condition("chat", "Reconciling=True/PodsRefused");
        assert!(message.starts_with("prefill pool: "), "{message}");

        ns.kubectl("delete quota/none");
        // A change of the pool starts a pod at once, where the refused one would wait its turn.
        ns.patch("infs/chat", json!({"spec": {"prefill": {"engine": {"maxNumSeqs": 8}}}}));
        ns.await_condition("chat", SERVING);
        await_remote_prefill(&url);
        assert_eq!(ns.role_pod_names("chat", "serve"), serving);

        ns.patch("infs/chat", json!({"spec": {"prefill": null}}));
        assert_eq!(ns.await_condition("chat", SERVING), "1 of 1 pods are ready");
        eventually(|| ns.kubectl("get pods --output name").lines().count(), 1);
        assert!(ns.managed_objects().iter().all(|object| !object.contains("prefill")));
    };
    let results = during(disruptions, |going| {
        let ask = || {
            // Leaves the cluster some of the cores.
            thread::sleep(Duration::from_millis(50));
            ask_at_length(&url)
        };
        let client = || std::iter::from_fn(|| going().then(ask)).collect::<Vec<_>>();
        thread::scope(|scope| {
            let clients = [(); 4].map(|()| scope.spawn(client));
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect::<Vec<_>>()
        })
    });
    assert_none_failed(&results);
}

#[test]
fn a_quantized_service_with_an_fp8_cache_answers_through_its_pool() {
    let ns = Namespace::new("quantized");
    let engine = json!({"quantization": "Int4", "kvCacheDtype": "FP8"});
    ns.apply("chat", tiny(json!({"engine": engine, "prefill": {"engine": {"maxNumSeqs": 8}}})));
    ns.await_condition("chat", SERVING);
    await_remote_prefill(&ns.url("chat"));
}
