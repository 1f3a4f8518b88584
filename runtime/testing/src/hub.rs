//! A stand-in for the hub. Every repository of `org` has the same files, and its name may call
//! for a quirk. Like the real one, it redirects for weights and links their SHA-256.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::body::Bytes;
use axum::extract::{Path as UrlPath, State};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::models::files_in;

pub struct Hub {
    pub port: u16,
    state: Shared,
    _runtime: Runtime,
}

type Shared = Arc<Mutex<Repository>>;

#[derive(Default)]
struct Repository {
    /// The SHA-256 of each file, by commit. The last is `main` and `refs/pr/1`.
    commits: Vec<HashMap<String, String>>,
    blobs: HashMap<String, Bytes>,
    /// The files whose bodies were asked for.
    fetched: Vec<String>,
    /// The files that were asked for or about.
    requested: Vec<String>,
    requests: usize,
    cdn_port: u16,
}

impl Hub {
    pub fn start() -> Self {
        let (state, runtime) = (Shared::default(), Runtime::new().unwrap());
        let routes = axum::Router::new()
            .route("/org/{name}/resolve/{revision}/{*file}", get(resolve))
            .route("/api/models/org/{name}/tree/{commit}/{folder}", get(tree))
            .route("/blobs/{name}/{sha256}", get(blob))
            .with_state(Arc::clone(&state));
        let [port, cdn_port] = [routes.clone(), routes].map(|routes| {
            let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
            let port = listener.local_addr().unwrap().port();
            runtime.spawn(axum::serve(listener, routes).into_future());
            port
        });
        state.lock().unwrap().cdn_port = cdn_port;
        Self { port, state, _runtime: runtime }
    }

    /// Makes the files of `folder` the next commit, and returns it.
    pub fn publish(&self, folder: &Path) -> String {
        let mut state = self.state.lock().unwrap();
        let mut commit = HashMap::new();
        for (name, path) in files_in(folder) {
            let line = Command::new("sha256sum").arg(&path).output().unwrap().stdout;
            let sha256 = String::from_utf8(line[..64].into()).unwrap();
            state.blobs.insert(sha256.clone(), std::fs::read(&path).unwrap().into());
            commit.insert(name, sha256);
        }
        state.commits.push(commit);
        format!("{:040}", state.commits.len() - 1)
    }

    pub fn take_fetched(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().fetched)
    }

    pub fn take_requested(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().requested)
    }
}

async fn resolve(
    State(state): State<Shared>,
    UrlPath((name, revision, file)): UrlPath<(String, String, String)>,
    method: Method,
    headers: HeaderMap,
) -> Response {
    if name == "silent" {
        std::future::pending::<()>().await;
    }
    let mut state = state.lock().unwrap();
    state.requests += 1;
    state.requested.push(file.clone());
    let refuse = |status, code| (status, [("x-error-code", code)]).into_response();
    let token = headers.get("authorization").map(|value| value.to_str().unwrap());
    match (name.as_str(), token) {
        (_, Some("Bearer expired")) => {
            let reason = [("x-error-message", "Invalid credentials in Authorization header")];
            return (StatusCode::UNAUTHORIZED, reason).into_response();
        }
        ("gated", Some("Bearer secret")) => {}
        ("gated", Some(_)) => return refuse(StatusCode::FORBIDDEN, "GatedRepo"),
        ("gated", None) => return refuse(StatusCode::UNAUTHORIZED, "GatedRepo"),
        ("unknown", Some(_)) => return refuse(StatusCode::NOT_FOUND, "RepoNotFound"),
        ("unknown", None) => return StatusCode::UNAUTHORIZED.into_response(),
        ("busy", _) if state.requests == 1 => {
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "1")]).into_response();
        }
        ("busy", _) if state.requests.is_multiple_of(5) => {
            return StatusCode::BAD_GATEWAY.into_response();
        }
        // This user's quota is used up by looking up the branch.
        (_, Some("Bearer limited")) if revision != "main" => {
            let quota = [("ratelimit", r#""resolvers";r=0;t=200"#)];
            return (StatusCode::TOO_MANY_REQUESTS, quota).into_response();
        }
        ("renamed", _) => {
            let location = format!("/org/tiny/resolve/{revision}/{file}");
            return (StatusCode::TEMPORARY_REDIRECT, [("location", location)]).into_response();
        }
        _ => {}
    }
    let number = match revision.as_str() {
        "main" | "refs/pr/1" => state.commits.len() - 1,
        commit => commit.parse().unwrap_or(usize::MAX),
    };
    let Some(commit) = state.commits.get(number) else {
        return refuse(StatusCode::NOT_FOUND, "RevisionNotFound");
    };
    let Some(sha256) = commit.get(&file).cloned() else {
        return refuse(StatusCode::NOT_FOUND, "EntryNotFound");
    };
    if method == Method::GET {
        state.fetched.push(file.clone());
        if name == "blocked" && file == "tokenizer.json" {
            return "Access denied".into_response();
        }
    }
    let (body, etag) = (state.blobs[&sha256].clone(), format!("\"{sha256}\""));
    let commit = [("x-repo-commit", format!("{number:040}"))];
    if !file.ends_with(".safetensors") {
        return (commit, [("etag", etag)], body).into_response();
    }
    // Only the gated one has a CDN of another origin, so the others stay behind a relay.
    let cdn = (name == "gated").then(|| format!("http://127.0.0.1:{}", state.cdn_port));
    let link = [
        ("location", format!("{}/blobs/{name}/{sha256}", cdn.unwrap_or_default())),
        ("x-linked-etag", etag),
        ("x-linked-size", body.len().to_string()),
    ];
    (StatusCode::FOUND, commit, link).into_response()
}

async fn tree(
    State(state): State<Shared>,
    UrlPath((name, commit, folder)): UrlPath<(String, usize, String)>,
) -> Response {
    let paths: Vec<String> = match name.as_str() {
        "no-tree" => return StatusCode::UNAUTHORIZED.into_response(),
        "html-tree" => return "<html>".into_response(),
        "wrong-tree" => vec![format!("{folder}/../outside.jinja"), "/outside.jinja".into()],
        _ => {
            let files = &state.lock().unwrap().commits[commit];
            files.keys().filter(|path| path.starts_with(&format!("{folder}/"))).cloned().collect()
        }
    };
    if paths.is_empty() {
        return (StatusCode::NOT_FOUND, [("x-error-code", "EntryNotFound")]).into_response();
    }
    let entries = paths.iter().map(|path| json!({"type": "file", "path": path}));
    Value::from_iter(entries).to_string().into_response()
}

async fn blob(
    State(state): State<Shared>,
    UrlPath((name, sha256)): UrlPath<(String, String)>,
    headers: HeaderMap,
) -> Response {
    let body = state.lock().unwrap().blobs[&sha256].clone();
    let range = headers.get("range").map(|range| range.to_str().unwrap());
    match (name.as_str(), range) {
        ("gated", _) if headers.contains_key("authorization") => {
            StatusCode::BAD_REQUEST.into_response()
        }
        ("corrupt", _) => vec![0; body.len()].into_response(),
        ("no-ranges", _) | (_, None) => body.into_response(),
        (_, Some(range)) => {
            let (first, last) = range.strip_prefix("bytes=").unwrap().split_once('-').unwrap();
            let sent = [("content-range", format!("bytes {first}-{last}/{}", body.len()))];
            let part = body.slice(first.parse::<usize>().unwrap()..=last.parse().unwrap());
            (StatusCode::PARTIAL_CONTENT, sent, part).into_response()
        }
    }
}
