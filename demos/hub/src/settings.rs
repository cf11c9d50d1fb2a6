//! The environment variables of `huggingface_hub`.

use std::env::VarError;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::http::Uri;

pub struct Settings {
    pub endpoint: Uri,
    pub cache: PathBuf,
    /// The variable that forbids requests, if one does.
    pub offline: Option<&'static str>,
    pub token: Option<String>,
    /// How long the hub may be silent when it is asked about a file, and when it is asked for one.
    pub etag_timeout: Duration,
    pub download_timeout: Duration,
    /// The wait before the first retry. It then doubles.
    pub backoff: Duration,
}

impl Settings {
    pub fn read(variable: &dyn Fn(&str) -> Result<String, VarError>) -> Result<Self> {
        let environment = Environment(variable);
        let home = match environment.path(&["HF_HOME"])? {
            Some(home) => home,
            None => environment.path(&["XDG_CACHE_HOME"])?.map_or_else(|| expand("~/.cache"), Ok)?.join("huggingface"),
        };
        Ok(Self {
            endpoint: environment.endpoint()?,
            cache: environment.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"])?.unwrap_or_else(|| home.join("hub")),
            offline: environment.flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])?,
            token: environment.token(&home)?,
            etag_timeout: environment.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: environment.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            backoff: Duration::from_millis(500),
        })
    }
}

struct Environment<'a>(&'a dyn Fn(&str) -> Result<String, VarError>);

impl Environment<'_> {
    /// The name and value of the first of these variables that holds something.
    fn first(&self, names: &[&'static str]) -> Result<Option<(&'static str, String)>> {
        for &name in names {
            match self.0(name) {
                Ok(value) if !value.trim().is_empty() => return Ok(Some((name, value))),
                Err(VarError::NotUnicode(_)) => bail!("{name} isn't valid Unicode"),
                _ => (),
            }
        }
        Ok(None)
    }

    fn path(&self, names: &[&'static str]) -> Result<Option<PathBuf>> {
        self.first(names)?.map(|(name, path)| expand(&path).context(name)).transpose()
    }

    fn flag(&self, names: &[&'static str]) -> Result<Option<&'static str>> {
        let is_true = |value: &str| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase());
        Ok(self.first(names)?.filter(|(_, value)| is_true(value)).map(|(name, _)| name))
    }

    fn timeout(&self, name: &'static str) -> Result<Duration> {
        let seconds = self.first(&[name])?.map(|(_, value)| value.trim().parse()).transpose();
        let seconds: Option<u32> = seconds.with_context(|| format!("{name} must be a whole number of seconds"))?;
        Ok(Duration::from_secs(seconds.filter(|&seconds| seconds > 0).unwrap_or(10).into()))
    }

    fn endpoint(&self) -> Result<Uri> {
        let text = self.first(&["HF_ENDPOINT"])?.map_or_else(|| "https://huggingface.co".into(), |(_, text)| text);
        let endpoint = text.parse().ok().filter(|uri: &Uri| matches!(uri.scheme_str(), Some("http" | "https")));
        endpoint.context("HF_ENDPOINT must be a URL that begins with https:// or http://")
    }

    fn token(&self, home: &Path) -> Result<Option<String>> {
        if self.flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])?.is_some() {
            return Ok(None);
        }
        let (source, text) = match self.first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])? {
            Some((name, text)) => (name.into(), text),
            None => {
                let path = self.path(&["HF_TOKEN_PATH"])?.unwrap_or_else(|| home.join("token"));
                match fs::read_to_string(&path) {
                    Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                    text => (path.display().to_string(), text.context(path.display().to_string())?),
                }
            }
        };
        let token = text.trim();
        ensure!(token.bytes().all(|byte| byte.is_ascii_graphic()), "{source} has a character that no token has");
        Ok((!token.is_empty()).then(|| token.into()))
    }
}

/// Replaces `~` and `$NAME`.
fn expand(path: &str) -> Result<PathBuf> {
    Ok(shellexpand::full(path)?.into_owned().into())
}
