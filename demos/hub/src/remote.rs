//! Requests to the hub about a repository's main branch.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::time::Duration;
use std::{fmt, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Entry;
use crate::checksum::{Checksum, is_hex};
use crate::settings::Settings;

const MAX_REDIRECTS: usize = 10;
/// A hub that asks for a longer wait than this isn't tried again.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Remote<'a> {
    settings: &'a Settings,
    repository: &'a str,
    retries: u32,
    agent: Agent,
}

impl<'a> Remote<'a> {
    pub fn new(settings: &'a Settings, repository: &'a str, retries: u32) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build();
        let config = Agent::config_builder().tls_config(tls).max_redirects(0).http_status_as_error(false);
        Self { settings, repository, retries, agent: config.accept_encoding("identity").build().new_agent() }
    }

    pub fn describe(&self, name: &str) -> Result<Entry> {
        let reply = self.retry(|| self.request(Method::HEAD, name, self.settings.etag_timeout))?;
        let commit = header(&reply, "x-repo-commit").filter(|commit| is_hex(commit, 40));
        let checksum = header(&reply, "x-linked-etag").or(header(&reply, "etag")).and_then(Checksum::from_etag);
        let (Some(commit), Some(checksum)) = (commit, checksum) else {
            let host = self.settings.endpoint.host().unwrap_or_default();
            bail!("{host} doesn't give a commit and a checksum, as a hub does; check HF_ENDPOINT and any proxy");
        };
        // A redirect's length is that of its own text.
        let length = header(&reply, "content-length").filter(|_| reply.status().is_success());
        let size = header(&reply, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        Ok(Entry { name: name.into(), commit: commit.into(), checksum, size })
    }

    /// Fills `file` with the bytes that the entry describes, or fails.
    pub fn download(&self, entry: &Entry, mut file: &File) -> Result<()> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}")?;
        self.retry(|| {
            let body = self.request(Method::GET, &entry.name, self.settings.download_timeout)?.into_body();
            let size = entry.size.or(body.content_length());
            let bar = ProgressBar::new(size.unwrap_or(0)).with_style(style.clone()).with_message(entry.name.clone());
            file.set_len(0).and_then(|()| file.rewind())?;
            // One byte more shows that there are too many.
            let body = body.into_reader().take(size.unwrap_or(u64::MAX).saturating_add(1));
            let found = io::copy(&mut bar.wrap_read(body), &mut file).map_err(|error| classify(error.into()))?;
            match size {
                Some(size) if found < size => Err(transient(format!("only {found} of its {size} bytes arrived"), None)),
                Some(size) if found > size => bail!("more than its {size} bytes arrived"),
                _ => Ok(()),
            }
        })?;
        ensure!(entry.checksum.matches(file)?, "what arrived doesn't have the checksum {}", entry.checksum.as_str());
        Ok(())
    }

    fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for retry in 0..self.retries {
            let outcome = attempt();
            let failure = outcome.as_ref().err().and_then(Error::downcast_ref::<Transient>);
            let Some(failure) = failure.filter(|failure| failure.wait <= LONGEST_WAIT) else { return outcome };
            thread::sleep(failure.wait.max(self.settings.backoff * (1 << retry)));
        }
        attempt()
    }

    /// It follows redirects itself: one may describe the file, and the token must go to the endpoint and nowhere else.
    fn request(&self, method: Method, name: &str, timeout: Duration) -> Result<Response<Body>> {
        let Settings { endpoint, token, .. } = self.settings;
        let base = endpoint.to_string();
        let mut uri: Uri = format!("{}/{}/resolve/main/{name}", base.trim_end_matches('/'), self.repository).parse()?;
        for _ in 0..=MAX_REDIRECTS {
            let is_hub = (uri.scheme(), uri.authority()) == (endpoint.scheme(), endpoint.authority());
            let token = token.as_ref().filter(|_| is_hub);
            let mut request = Request::builder().method(&method).uri(&uri);
            if let Some(token) = token {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            // Only silence is limited, so a slow download takes as long as it needs.
            let request = (self.agent.configure_request(request.body(())?))
                .timeout_resolve(Some(timeout))
                .timeout_connect(Some(timeout))
                .timeout_per_read(Some(timeout))
                .build();
            // Errors name only the host, since the rest of a URL may hold a password or a signature.
            let host = uri.host().unwrap_or_default();
            let reply = self.agent.run(request).map_err(classify).with_context(|| format!("can't reach {host}"))?;
            let describes = method == Method::HEAD && header(&reply, "x-linked-etag").is_some();
            match header(&reply, "location").filter(|_| reply.status().is_redirection()) {
                Some(_) if describes => return Ok(reply),
                Some(location) => uri = follow(&uri, location).with_context(|| format!("{host} redirects nowhere"))?,
                None if reply.status().is_success() => return Ok(reply),
                None => return Err(refusal(host, &reply, token.is_some())),
            }
        }
        bail!("there are more than {MAX_REDIRECTS} redirects")
    }
}

fn header<'a>(reply: &'a Response<Body>, name: &str) -> Option<&'a str> {
    reply.headers().get(name)?.to_str().ok()
}

/// `location` is a whole URL, or a path on the same host.
fn follow(from: &Uri, location: &str) -> Result<Uri> {
    let mut to = location.parse::<Uri>()?.into_parts();
    if to.authority.is_none() {
        (to.scheme, to.authority) = (from.scheme().cloned(), from.authority().cloned());
    }
    Ok(Uri::from_parts(to)?)
}

fn refusal(host: &str, reply: &Response<Body>, had_token: bool) -> Error {
    let answer = format!("{host} answers {}", reply.status());
    match reply.status().as_u16() {
        401 if had_token => {
            anyhow!("{answer}: the token from HF_TOKEN or `hf auth login` is invalid, or has no access")
        }
        401 => anyhow!("{answer}: the repository doesn't exist, or needs a token from HF_TOKEN or `hf auth login`"),
        403 => anyhow!("{answer}: access is denied; a gated model needs its terms accepted, and a token in HF_TOKEN"),
        404 => anyhow!("{answer}: there is no such file or repository"),
        408 | 429 | 500 | 502..=504 => {
            let seconds = header(reply, "retry-after").and_then(|seconds| seconds.parse().ok());
            Transient { message: answer, source: None, wait: Duration::from_secs(seconds.unwrap_or(0)) }.into()
        }
        _ => anyhow!(answer),
    }
}

/// A failure that may pass.
#[derive(Debug)]
pub struct Transient {
    message: String,
    source: Option<Error>,
    /// How long the hub asks to be left alone.
    wait: Duration,
}

impl fmt::Display for Transient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Transient {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_ref()?.as_ref())
    }
}

fn transient(message: impl ToString, source: Option<Error>) -> Error {
    Transient { message: message.to_string(), source, wait: Duration::ZERO }.into()
}

/// A lost connection may come back. A bad certificate or a full disk won't mend itself.
fn classify(error: ureq::Error) -> Error {
    use ErrorKind::*;
    match error {
        ureq::Error::Timeout(_) => transient("it timed out", Some(error.into())),
        ureq::Error::ConnectionFailed => transient(error.to_string(), Some(error.into())),
        ureq::Error::Io(error) => match error.kind() {
            ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe | TimedOut => {
                transient(error.to_string(), Some(error.into()))
            }
            UnexpectedEof => transient("the connection closed early", Some(error.into())),
            _ => error.into(),
        },
        error => error.into(),
    }
}
