//! The HTTP client of every download: its proxy, the authorities it trusts, and its failures.

use std::path::Path;
use std::time::Duration;

use hyper_util::client::proxy::matcher::Matcher;
use reqwest::{Certificate, Client, ClientBuilder, Proxy};
use url::{Host, Url};

use crate::ErrorKind::{InvalidSettings, Unavailable};
use crate::environment::{self, variable};
use crate::error::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Where Debian and Alpine, Red Hat, and SUSE keep the public authorities.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

pub fn client(adjust: impl FnOnce(ClientBuilder) -> ClientBuilder) -> Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("inferrum/", env!("CARGO_PKG_VERSION")))
        // HTTP/2 would put all the pieces of a download on one connection.
        .http1_only()
        .connect_timeout(CONNECT_TIMEOUT)
        .proxy(proxy()?)
        .tls_certs_merge(extra_authorities()?);
    adjust(builder).build().map_err(|cause| {
        InvalidSettings.because(format!("cannot set up HTTP: {}", describe(&cause)))
    })
}

/// A failure to reach `peer`, or to read its answer.
pub fn failure(peer: &str, cause: &dyn std::error::Error) -> Error {
    let cause = describe(cause);
    if cause.contains("UnknownIssuer") {
        let advice = "name its authority in SSL_CERT_FILE or SSL_CERT_DIR";
        return InvalidSettings
            .because(format!("the certificate of {peer} is not trusted: {advice}"));
    }
    Unavailable.because(format!("cannot read from {peer}: {cause}"))
}

/// The whole chain of causes, of which some libraries print a part and some do not.
pub fn describe(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}

/// The TLS library reads `SSL_CERT_FILE` and `SSL_CERT_DIR` itself, but instead of the system's
/// store, and it passes over what it cannot read.
fn extra_authorities() -> Result<Vec<Certificate>> {
    let read = |path: &Path| {
        let pem = std::fs::read(path).map_err(|cause| cause.to_string())?;
        let bundle = Certificate::from_pem_bundle(&pem).ok().filter(|bundle| !bundle.is_empty());
        bundle.ok_or_else(|| "it is not a file of PEM certificates".to_owned())
    };
    let system = SYSTEM_BUNDLES.iter().find_map(|path| read(Path::new(path)).ok());
    let mut authorities = system.unwrap_or_default();
    for name in ["SSL_CERT_FILE", "AWS_CA_BUNDLE"] {
        let Some(path) = environment::path(name) else { continue };
        authorities.extend(read(&path).map_err(|cause| {
            InvalidSettings.because(format!("cannot use {name} ({}): {cause}", path.display()))
        })?);
    }
    Ok(authorities)
}

fn proxy() -> Result<Proxy> {
    let http = proxy_for("HTTP_PROXY")?;
    let https = proxy_for("HTTPS_PROXY")?;
    // reqwest does not apply NO_PROXY to a custom proxy, so its matcher is asked here.
    let exceptions = either_case("NO_PROXY").unwrap_or_default();
    let matcher = Matcher::builder().all("http://proxy").no(exceptions).build();
    Ok(Proxy::custom(move |url| {
        matcher.intercept(&url.as_str().parse().ok()?)?;
        let proxy = if url.scheme() == "https" { &https } else { &http };
        proxy.clone().filter(|_| !is_internal(url))
    }))
}

fn proxy_for(name: &str) -> Result<Option<Url>> {
    let setting = |name| either_case(name).map(|text| (name, text));
    let Some((name, text)) = setting(name).or_else(|| setting("ALL_PROXY")) else {
        return Ok(None);
    };
    let url = Url::parse(&if text.contains("://") { text } else { format!("http://{text}") });
    let schemes = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"];
    match url {
        Ok(url) if schemes.contains(&url.scheme()) => Ok(Some(url)),
        _ => Err(InvalidSettings.because(format!("{name} is not the URL of a proxy"))),
    }
}

fn either_case(name: &str) -> Option<String> {
    variable(name).or_else(|| variable(&name.to_lowercase()))
}

/// Whether `url` means something only on this host or in this cluster, where no proxy can reach.
fn is_internal(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => {
            let name = name.trim_end_matches('.');
            let suffixes = [".svc", ".cluster.local", ".localhost"];
            !name.contains('.') || suffixes.iter().any(|suffix| name.ends_with(suffix))
        }
        // Clouds hand out credentials at link-local addresses, and AWS also in fd00:ec2::/32.
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_link_local(),
        Some(Host::Ipv6(address)) => {
            address.is_loopback() || matches!(address.segments(), [0xfd00, 0xec2, ..])
        }
        None => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_of_this_host_or_cluster_are_internal() {
        let internal = |host| is_internal(&format!("http://{host}:8333").parse().unwrap());
        for host in ["s3", "s3.store.SVC", "s3.store.svc.cluster.local.", "127.0.0.2", "[::1]"] {
            assert!(internal(host), "{host}");
        }
        for host in ["s3.test", "svc.test", "s3.svc.test", "s3.mysvc", "s3.mycluster.local"] {
            assert!(!internal(host), "{host}");
        }
    }
}
