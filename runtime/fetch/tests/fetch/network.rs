//! Proxies and private authorities. The names here are looked up by the proxy, or in a hosts file.

use std::fs;
use std::process::Command;

use inferrum_fetch::ErrorKind::InvalidSettings;
use inferrum_testing::{Relay, printed_folder, testdata, with_mounts};

use crate::parts::{Origin, Tls, says};

from_hub_and_s3!(
    #[ignore = "needs openssl and Python"]
    downloads_go_through_a_proxy,
    #[ignore = "needs user namespaces"]
    the_cluster_and_no_proxy_bypass_it,
    #[ignore = "needs openssl, Python and user namespaces"]
    a_private_authority_is_trusted_beside_the_public_ones,
);

/// With an empty cache, which would otherwise hide a failure.
#[track_caller]
fn downloads(origin: &Origin, command: &mut Command) {
    fs::remove_dir_all(origin.volume.path()).unwrap();
    assert!(printed_folder(command).join("config.json").exists());
}

fn downloads_go_through_a_proxy(origin: Origin) {
    origin.publish(&testdata("tiny-llama"));
    let tls = Tls::before(origin.relay.port);
    for (variable, endpoint, server, target) in [
        ("HTTP_PROXY", "http://models.test", origin.relay.port, " http://models.test/"),
        ("HTTPS_PROXY", "https://models.test", tls.port, "CONNECT models.test:443 "),
        ("https_proxy", "https://models.test", tls.port, "CONNECT models.test:443 "),
    ] {
        let proxy = Relay::to(server);
        let mut download = origin.download_from(endpoint);
        download.env(variable, format!("http://me:p%40ss@127.0.0.1:{}", proxy.port));
        downloads(&origin, download.env("SSL_CERT_FILE", &tls.authority));
        let heads = proxy.with(|traffic| traffic.heads.clone());
        // me:p@ss
        let is_right = |head: &String| head.contains(target) && head.contains("Basic bWU6cEBzcw==");
        assert!(!heads.is_empty() && heads.iter().all(is_right), "{heads:?}");
    }
    says(
        origin.download().env("HTTPS_PROXY", "ftp://127.0.0.1"),
        InvalidSettings,
        "HTTPS_PROXY is not the URL",
    );
}

fn the_cluster_and_no_proxy_bypass_it(origin: Origin) {
    origin.publish(&testdata("tiny-llama"));
    let cases = [
        ("models.test", "other.test", true),
        ("models.test", "other.test, models.test", false),
        ("models.test", ".test", false),
        ("models.test", "*", false),
        ("store.models.svc", "", false),
        ("store.models.svc.cluster.local", "", false),
        ("10-0-0-1.models.pod.cluster.local", "", false),
        ("store", "", false),
        ("127.0.0.1", "", false),
    ];
    let hosts = tempfile::NamedTempFile::new().unwrap();
    fs::write(&hosts, cases.map(|(host, ..)| format!("127.0.0.1 {host}\n")).concat()).unwrap();
    let mounts = format!("mount --bind {} /etc/hosts", hosts.path().display());
    for (host, no_proxy, is_proxied) in cases {
        let proxy = Relay::to(origin.relay.port);
        let mut download = origin.download_from(&format!("http://{host}:{}", origin.relay.port));
        download.env("HTTP_PROXY", format!("127.0.0.1:{}", proxy.port)).env("NO_PROXY", no_proxy);
        downloads(&origin, &mut with_mounts(&mounts, &download));
        assert_eq!(
            proxy.with(|traffic| !traffic.heads.is_empty()),
            is_proxied,
            "{host} {no_proxy}"
        );
    }
}

fn a_private_authority_is_trusted_beside_the_public_ones(origin: Origin) {
    origin.publish(&testdata("tiny-llama"));
    let (tls, other) = (Tls::before(origin.relay.port), Tls::before(1));
    let download = || origin.download_from(&format!("https://127.0.0.1:{}", tls.port));
    says(&mut download(), InvalidSettings, "is not trusted: name its authority in SSL_CERT_FILE");
    says(download().env("SSL_CERT_FILE", &other.authority), InvalidSettings, "is not trusted");
    says(
        download().env("SSL_CERT_FILE", "/no/ca.crt"),
        InvalidSettings,
        "cannot use SSL_CERT_FILE (/no/ca.crt)",
    );
    says(
        download().env("SSL_CERT_FILE", testdata("tiny-llama.json")),
        InvalidSettings,
        "not a file of PEM",
    );

    downloads(&origin, download().env("SSL_CERT_FILE", &tls.authority));
    downloads(&origin, download().env("SSL_CERT_DIR", tls.authority.parent().unwrap()));
    // The server's authority stands in for the public ones.
    let mounts = format!(
        "mount -t tmpfs tmpfs /etc/ssl/certs; cp {} /etc/ssl/certs/ca-certificates.crt",
        tls.authority.display()
    );
    downloads(
        &origin,
        &mut with_mounts(&mounts, download().env("SSL_CERT_FILE", &other.authority)),
    );
}
