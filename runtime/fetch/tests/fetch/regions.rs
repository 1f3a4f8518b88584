//! A bucket in another region than the client's. SeaweedFS has no regions, so this is a stand-in.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use axum::extract::Path as UrlPath;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use inferrum_fetch::ErrorKind::InvalidSettings;
use inferrum_testing::{printed_folder, testdata, walk};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::parts::{KEYS, PROGRAM, assert_same_files, says};

const REGION: &str = "eu-north-1";
const MODEL: &str = "tiny-llama";
const ETAG: &str = "\"1\"";

/// A store whose bucket `models` holds the tiny model.
struct Store {
    port: u16,
    cache: TempDir,
    _runtime: Runtime,
}

impl Store {
    /// `refusal` answers every request that is not signed for `REGION`.
    fn start(refusal: fn() -> Response) -> Self {
        let is_signed_for_region = |headers: &HeaderMap| {
            headers["authorization"].to_str().unwrap().contains(&format!("/{REGION}/s3/"))
        };
        let list = async move |headers: HeaderMap| {
            if is_signed_for_region(&headers) { listing() } else { refusal() }
        };
        let read = async move |UrlPath(name): UrlPath<String>, headers: HeaderMap| {
            if is_signed_for_region(&headers) { object(&name) } else { refusal() }
        };
        let routes =
            axum::Router::new().route("/models", get(list)).route("/models/{name}", get(read));
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(axum::serve(listener, routes).into_future());
        Self { port, cache: tempfile::tempdir().unwrap(), _runtime: runtime }
    }

    fn download(&self) -> Command {
        let mut command = Command::new(PROGRAM);
        command.env_clear().arg("s3://models").envs(KEYS).env("XDG_CACHE_HOME", self.cache.path());
        command.env("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", self.port));
        command
    }
}

fn listing() -> Response {
    let entry = |path: PathBuf| {
        format!(
            "<Contents><Key>{}</Key><Size>{}</Size><ETag>{ETAG}</ETag>\
             <LastModified>2026-01-01T00:00:00Z</LastModified></Contents>",
            path.file_name().unwrap().display(),
            path.metadata().unwrap().len()
        )
    };
    let entries: String = walk(&testdata(MODEL)).into_iter().map(entry).collect();
    format!("<ListBucketResult>{entries}</ListBucketResult>").into_response()
}

/// Each file is small enough to be asked for in one range.
fn object(name: &str) -> Response {
    let body = fs::read(testdata(MODEL).join(name)).unwrap();
    let headers = [
        ("content-range", format!("bytes 0-{}/{}", body.len() - 1, body.len())),
        ("etag", ETAG.to_owned()),
        ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT".to_owned()),
    ];
    (StatusCode::PARTIAL_CONTENT, headers, body).into_response()
}

fn redirect_to(region: &'static str) -> Response {
    (StatusCode::MOVED_PERMANENTLY, [("x-amz-bucket-region", region)]).into_response()
}

#[test]
fn a_redirect_to_the_buckets_region_is_followed() {
    let store = Store::start(|| redirect_to(REGION));
    let folder = printed_folder(&mut store.download());
    assert_same_files(&folder, &testdata(MODEL));
    for region in ["us-west-2", REGION] {
        assert_eq!(printed_folder(store.download().env("AWS_REGION", region)), folder);
    }
}

#[test]
fn a_signature_for_the_wrong_region_is_made_again_for_the_expected_one() {
    let store = Store::start(|| {
        let code = "<Code>AuthorizationHeaderMalformed</Code>";
        let body = format!("<Error>{code}<Region>{REGION}</Region></Error>");
        (StatusCode::BAD_REQUEST, body).into_response()
    });
    assert_same_files(&printed_folder(&mut store.download()), &testdata(MODEL));
}

#[test]
fn a_redirect_to_a_wrong_or_malformed_region_is_explained() {
    let refusals: [fn() -> Response; 3] = [
        || redirect_to("us-west-2"),
        || redirect_to("no region/"),
        || StatusCode::MOVED_PERMANENTLY.into_response(),
    ];
    for refusal in refusals {
        let store = Store::start(refusal);
        says(&mut store.download(), InvalidSettings, "in another region: check AWS_REGION");
    }
}
