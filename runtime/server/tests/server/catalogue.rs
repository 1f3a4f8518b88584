//! metrics.yaml holds for the running server, and docs/metrics.md is made from it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::net::TcpListener;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::support::{
    Emulator, SMOLLM2, Server, inferrum, mixture_of_experts, model_cache, real_model, small_model,
};

#[derive(Deserialize)]
struct Family {
    name: String,
    r#type: String,
    help: String,
    #[serde(default)]
    labels: Map<String, Value>,
}

impl Family {
    fn all() -> Vec<Self> {
        serde_yaml::from_str(include_str!("../../metrics.yaml")).unwrap()
    }

    fn values(&self, label: &str) -> Vec<String> {
        Vec::deserialize(&self.labels[label]).unwrap()
    }

    fn row(&self) -> String {
        let labels = self.labels.keys().map(|label| match &self.values(label)[..] {
            [] => format!("`{label}`"),
            values => format!("`{label}`: {}", values.join(", ")),
        });
        let labels = labels.collect::<Vec<_>>().join("; ");
        format!("| `{}` | {} | {labels} | {} |\n", self.name, self.r#type, self.help)
    }
}

/// Sizes and facts. Every other series starts at zero.
const CONSTANT: [&str; 6] =
    ["_info{", "inferrum_ready", "=\"max\"", "=\"free\"", "=\"tokens_per\"", "memory_type"];

fn check_before_any_request(server: &Server, ranks: usize) {
    let (status, text) = server.get("/metrics");
    assert_eq!(status, 200);
    let types: BTreeSet<_> = text.lines().filter_map(|line| line.strip_prefix("# TYPE ")).collect();
    let listed: Vec<_> =
        Family::all().iter().map(|one| format!("{} {}", one.name, one.r#type)).collect();
    assert_eq!(types, listed.iter().map(String::as_str).collect());

    let scrape = server.scrape();
    for family in Family::all() {
        let suffix = if family.r#type == "histogram" { "_count" } else { "" };
        let (mut found, mut count) = (BTreeMap::<_, BTreeSet<_>>::new(), 0);
        for series in scrape.keys() {
            let (name, labels) = series.split_once('{').unwrap_or((series, ""));
            if name.strip_suffix(suffix) == Some(&family.name) {
                count += 1;
                for (label, value) in labels.split([',', '}']).filter_map(|one| one.split_once('='))
                {
                    found.entry(label).or_default().insert(value.trim_matches('"').to_owned());
                }
            }
        }
        let labels: BTreeSet<_> = family.labels.keys().map(String::as_str).collect();
        assert_eq!(found.keys().copied().collect::<BTreeSet<_>>(), labels, "{}", family.name);
        assert_eq!(count, found.values().map(BTreeSet::len).product::<usize>(), "{}", family.name);
        for (label, values) in found {
            let wanted = match label {
                "model" | "model_name" => vec!["test".to_owned()],
                "rank" => (0..ranks).map(|rank| rank.to_string()).collect(),
                _ => family.values(label),
            };
            assert!(wanted.is_empty() || values == wanted.into_iter().collect(), "{values:?}");
        }
    }
    for (series, value) in scrape {
        assert!(value == 0.0 || CONSTANT.iter().any(|part| series.contains(part)), "{series}");
    }
}

#[test]
fn every_family_is_there_at_zero_while_the_model_loads() {
    let silent_hub = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut serve, home) = (inferrum(), tempfile::tempdir().unwrap());
    serve.args(["serve", "org/model", "--attention-dp=2"]).env_remove("HF_HUB_OFFLINE");
    serve.env("HF_ENDPOINT", format!("http://{}", silent_hub.local_addr().unwrap()));
    serve.env("HF_HOME", home.path()).env("NO_PROXY", "127.0.0.1");
    let server = Server::spawn(&mut serve);
    check_before_any_request(&server, 2);
    assert_eq!(server.metric("inferrum_model_info", &[]), 0.0);
    assert_eq!((server.get("/health").0, server.perf_records().len()), (503, 0));
}

fn check_in_every_mode(has_gpu: bool, start: impl Fn(&Path, &[&str]) -> Server) {
    let (dense, experts) = (small_model(), mixture_of_experts());
    for (model, ranks, flags) in [
        (&dense, 1, &["--max-num-batched-tokens=16"][..]),
        (&experts, 2, &["--attention-dp=2", "--enforce-eager", "--max-num-batched-tokens=16"]),
    ] {
        let server = start(model.path(), flags);
        check_before_any_request(&server, ranks);
        let memory = |kind| server.metric("nv_trt_llm_runtime_memory_metrics", &[kind]) > 1e6;
        assert_eq!(["cpu", "gpu", "pinned"].map(memory), [true, has_gpu, has_gpu]);
        let version = format!("version=\"{}\"", env!("CARGO_PKG_VERSION"));
        assert_eq!(server.metric("inferrum_build_info", &[&version]), 1.0);
        assert_eq!(server.metric("inferrum_model_info", &[]), 1.0);
    }
}

#[test]
fn every_family_is_there_at_zero_in_every_mode_on_the_cpu() {
    check_in_every_mode(false, Server::start);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn every_family_is_there_at_zero_in_every_mode_on_a_gpu() {
    let emulator = Emulator::new().set("DEVICES", "2");
    check_in_every_mode(true, |model, flags| emulator.start(model, flags));
}

#[test]
#[ignore = "needs a downloaded model"]
fn the_model_info_has_the_commit_of_a_model_from_the_hub() {
    let snapshot = real_model();
    let revision = format!("revision=\"{}\"", snapshot.file_name().unwrap().display());
    let server =
        Server::spawn(inferrum().args(["serve", SMOLLM2]).env("HF_HUB_CACHE", model_cache()));
    server.wait_until_ready();
    assert_eq!(
        [&*revision, ""].map(|label| server.metric("inferrum_model_info", &[label])),
        [1.0; 2]
    );
}

#[test]
fn the_lowest_sample_limit_of_the_crd_holds_64_ranks_and_50_keys() {
    let keys = tempfile::tempdir().unwrap();
    (0..50).for_each(|name| fs::write(keys.path().join(name.to_string()), "key").unwrap());
    let flag = format!("--api-key-dir={}", keys.path().display());
    let samples = Server::tiny(&["--attention-dp=64", "--device=instant", &flag]).scrape().len();

    let crd: Value =
        serde_yaml::from_str(include_str!("../../../../crds/inferenceservices.yaml")).unwrap();
    let spec = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];
    let limit = &spec["properties"]["monitoring"]["properties"]["sampleLimit"]["minimum"];
    assert!(samples as f64 <= limit.as_f64().unwrap(), "{samples}");
}

#[test]
fn the_histograms_keep_every_bucket_that_vllm_has() {
    let scrape = Server::tiny(&[]).scrape();
    for (names, bounds) in [
        (
            "time_to_first_token_seconds",
            "0.001 0.005 0.01 0.02 0.04 0.06 0.08 0.1 0.25 0.5 0.75 1 2.5 5 7.5 10 20 40 80 160 640 2560",
        ),
        (
            "inter_token_latency_seconds request_time_per_output_token_seconds",
            "0.01 0.025 0.05 0.075 0.1 0.15 0.2 0.3 0.4 0.5 0.75 1 2.5 5 7.5 10 20 40 80",
        ),
        (
            "e2e_request_latency_seconds request_queue_time_seconds",
            "0.3 0.5 0.8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680",
        ),
        ("iteration_tokens_total", "1 8 16 32 64 128 256 512 1024 2048 4096 8192 16384"),
        (
            "request_prompt_tokens request_generation_tokens",
            "1 2 5 10 20 50 100 200 500 1000 100000",
        ),
    ] {
        for (name, bound) in
            names.split(' ').flat_map(|name| bounds.split(' ').map(move |bound| (name, bound)))
        {
            let series = format!("vllm:{name}_bucket{{model_name=\"test\",le=\"{bound}\"}}");
            assert!(scrape.contains_key(&series), "{series}");
        }
    }
}

#[test]
fn the_reference_in_the_docs_is_current() {
    const START: &str = "<!-- Generated from runtime/server/metrics.yaml. -->\n";
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/metrics.md");
    let page = fs::read_to_string(&path).unwrap();
    let (prose, _) = page.split_once(START).unwrap();
    let rows: String = Family::all().iter().map(Family::row).collect();
    let wanted =
        format!("{prose}{START}\n| Family | Type | Labels | Meaning |\n|---|---|---|---|\n{rows}");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return fs::write(path, wanted).unwrap();
    }
    assert!(page == wanted, "docs/metrics.md is stale; run this test with UPDATE_DOCS=1");
}
