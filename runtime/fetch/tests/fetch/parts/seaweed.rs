//! A real S3 server. It takes 15 s to accept objects, so the tests share one, a bucket each.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use inferrum_testing::{eventually, files_in};
use serde_json::json;

pub const KEYS: [(&str, &str); 2] =
    [("AWS_ACCESS_KEY_ID", "key"), ("AWS_SECRET_ACCESS_KEY", "secret")];
const PARTS: [&str; 4] = ["s3", "master", "volume", "filer"];
/// A static is never dropped, so a shell cleans up when its input closes: when the tests end.
const KEEPER: &str =
    r#"trap '' INT; "$@" & read -r _; kill -KILL $!; wait; rm -rf "$PWD" $SOCKETS"#;

static SERVER: LazyLock<(u16, Child)> = LazyLock::new(start);

pub struct Bucket {
    pub port: u16,
    pub name: String,
}

impl Bucket {
    pub fn private() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        Self::create(format!("models-{}", COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    /// Anyone may read it.
    pub fn public() -> Self {
        Self::create("public".to_owned())
    }

    fn create(name: String) -> Self {
        let bucket = Self { port: SERVER.0, name };
        assert!(curl(bucket.port, &bucket.name, &["-X", "PUT"]));
        bucket
    }

    /// `prefix` is URL-encoded, and empty or ends in a slash.
    pub fn upload(&self, folder: &Path, prefix: &str) {
        for (name, path) in files_in(folder) {
            let key = format!("{}/{prefix}{name}", self.name);
            let is_stored = || curl(self.port, &key, &["-T", path.to_str().unwrap()]);
            eventually(&format!("SeaweedFS has warmed up and takes {key}"), is_stored);
        }
    }

    pub fn delete(&self, key: &str) {
        assert!(curl(self.port, &format!("{}/{key}", self.name), &["-X", "DELETE"]), "{key}");
    }
}

fn start() -> (u16, Child) {
    let tool = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/tool.sh");
    let installed = Command::new(&tool).args(["weed", "version"]).output().unwrap();
    assert!(installed.status.success(), "{installed:?}");

    let data = tempfile::tempdir().unwrap().keep();
    let credentials = json!([{"accessKey": KEYS[0].1, "secretKey": KEYS[1].1}]);
    let identities = json!({"identities": [
        {"name": "admin", "credentials": credentials, "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public"]},
    ]});
    fs::write(data.join("s3.json"), identities.to_string()).unwrap();
    let mut weed = Command::new("sh");
    weed.args(["-c", KEEPER, "sh"]).arg(tool).args(["weed", "server", "-dir=."]);
    weed.args(["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"])
        .args(["-master.peers=none", "-volume.max=1000", "-volume.minFreeSpace=0"])
        .args(["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"])
        .args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]);

    // It cannot be given port 0. These are below the range from which other tests get theirs.
    let first = 20_000 + (std::process::id() % 1000) as u16 * 8;
    let mut free = (first..).filter(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok());
    let ports = PARTS.map(|part| (part, free.next().unwrap(), free.next().unwrap()));
    for (part, port, grpc) in ports {
        weed.args([format!("-{part}.port={port}"), format!("-{part}.port.grpc={grpc}")]);
    }
    // It has no flag to put these elsewhere.
    let sockets = ports.map(|(part, _, grpc)| format!("/tmp/seaweedfs-{part}-grpc-{grpc}.sock"));
    let log = File::create(data.join("log")).unwrap();
    weed.env("SOCKETS", sockets.join(" ")).current_dir(&data).stdin(Stdio::piped());
    let keeper = weed.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
    let port = ports[0].1;
    eventually("SeaweedFS answers", || {
        let log = fs::read_to_string(data.join("log")).unwrap();
        assert!(!log.lines().any(|line| line.starts_with('F')), "SeaweedFS has failed: {log}");
        curl(port, "", &[])
    });
    (port, keeper)
}

fn curl(port: u16, path: &str, args: &[&str]) -> bool {
    let mut curl = Command::new("curl");
    curl.args(["--fail", "--max-time", "120", "--noproxy", "*"])
        .args(["--aws-sigv4", "aws:amz:us-east-1:s3"])
        .args(["--user", &format!("{}:{}", KEYS[0].1, KEYS[1].1)])
        .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
        .args(args)
        .arg(format!("http://127.0.0.1:{port}/{path}"));
    curl.output().expect("these tests need curl").status.success()
}
