//! A port behind TLS, with a certificate from an authority of its own.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::Running;

pub struct Tls {
    pub port: u16,
    /// Alone in its folder.
    pub authority: PathBuf,
    _front: Running,
    _files: TempDir,
}

impl Tls {
    /// For 127.0.0.1 and models.test.
    pub fn before(server: u16) -> Self {
        let files = tempfile::tempdir().unwrap();
        std::fs::create_dir(files.path().join("trust")).unwrap();
        let common = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        for particular in [
            format!("-subj /CN=authority-{server} -keyout ca.key -out trust/ca.crt"),
            "-subj /CN=server -keyout key -out crt -CA trust/ca.crt -CAkey ca.key \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1,DNS:models.test"
                .to_owned(),
        ] {
            let mut openssl = Command::new("openssl");
            openssl.args(common.split(' ').chain(particular.split(' '))).current_dir(files.path());
            let output = openssl.output().expect("these tests need openssl");
            assert!(output.status.success(), "{output:?}");
        }
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fetch/parts/tls_front.py");
        let mut python = Command::new("python3");
        python.arg(script).args(["crt", "key", &server.to_string()]).current_dir(files.path());
        let mut front = Running(python.stdout(Stdio::piped()).spawn().unwrap());
        let line = BufReader::new(front.0.stdout.take().unwrap()).lines().next();
        let port = line.unwrap().unwrap().parse().unwrap();
        Self { port, authority: files.path().join("trust/ca.crt"), _front: front, _files: files }
    }
}
