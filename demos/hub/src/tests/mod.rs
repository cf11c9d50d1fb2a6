//! The client against a mock of the hub.

mod mock;

use std::env::VarError;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::Result;
use mock::{Reply, Request, Server};
use tempfile::{TempDir, tempdir};

use crate::{Settings, fetch_with};

const COMMIT: &str = "1111111111111111111111111111111111111111";
const LATER: &str = "2222222222222222222222222222222222222222";
const TOKEN: &str = "hf_mock_secret";

/// A name, a text and its ETag, from `git hash-object` or `sha256sum`.
type Sample = (&'static str, &'static str, &'static str);
const CONFIG: Sample = ("config.json", "hello\n", "ce013625030ba8dba906f756967f9e9ca394464a");
const NEW_CONFIG: Sample = ("config.json", "test content\n", "d670460b4b4aece5915caf5c68d12f560a9fe3e4");
const WEIGHTS: Sample = ("onnx/model.onnx", "abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");

/// A mirror's answer, which has no redirects.
fn serve(request: &Request, commit: &str, config: Sample) -> Reply {
    let is_wanted = |(name, ..): &Sample| request.path == format!("/org/name/resolve/main/{name}");
    let Some((_, text, etag)) = [config, WEIGHTS].into_iter().find(is_wanted) else { return Reply::new(404, "") };
    Reply::new(200, text).with("ETag", format!("\"{etag}\"")).with("X-Repo-Commit", commit)
}

fn healthy(request: &Request) -> Reply {
    serve(request, COMMIT, CONFIG)
}

fn read_settings(variables: &[(&str, &str)]) -> Result<Settings> {
    let value = |name: &str| variables.iter().find(|it| it.0 == name).map(|it| it.1.to_owned());
    Settings::read(&|name| value(name).ok_or(VarError::NotPresent))
}

/// A user's `HF_HOME`.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempdir().unwrap())
    }

    fn settings(&self, endpoint: &str, variables: &[(&str, &str)]) -> Settings {
        let own = [("HF_HOME", self.0.path().to_str().unwrap()), ("HF_ENDPOINT", endpoint)];
        Settings { backoff: Duration::from_millis(10), ..read_settings(&[variables, &own].concat()).unwrap() }
    }

    fn fetch(&self, endpoint: &str, variables: &[(&str, &str)]) -> Result<PathBuf> {
        fetch_with(&self.settings(endpoint, variables), "org/name", &[CONFIG.0, WEIGHTS.0])
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join("hub/models--org--name").join(path)
    }

    /// Every file of the repository's folder.
    fn files(&self) -> Vec<PathBuf> {
        fn below(path: PathBuf) -> Vec<PathBuf> {
            match fs::read_dir(&path) {
                Ok(entries) => entries.flat_map(|entry| below(entry.unwrap().path())).collect(),
                Err(_) => Vec::from_iter(path.symlink_metadata().map(|_| path)),
            }
        }
        below(self.path(""))
    }
}

#[track_caller]
fn assert_has(folder: &Path, samples: [Sample; 2]) {
    for (name, text, _) in samples {
        assert_eq!(fs::read_to_string(folder.join(name)).unwrap(), text);
    }
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T>, fragment: &str) {
    let text = crate::one_line(&outcome.err().expect(fragment));
    assert!(text.contains(fragment) && !text.contains(TOKEN), "{fragment:?}: {text}");
}

#[cfg(unix)]
#[test]
fn the_cache_has_hugging_faces_layout() {
    use std::os::unix::fs::PermissionsExt;

    let (home, hub) = (Home::new(), Server::new(healthy));
    let folder = home.fetch(&format!("{}/", hub.url), &[]).unwrap();
    assert_eq!(folder, home.path("snapshots").join(COMMIT));
    assert_has(&folder, [CONFIG, WEIGHTS]);
    assert_eq!(fs::read_to_string(home.path("refs/main")).unwrap(), COMMIT);
    assert_eq!(folder.join(CONFIG.0).read_link().unwrap(), Path::new("../../blobs").join(CONFIG.2));
    assert_eq!(folder.join(WEIGHTS.0).read_link().unwrap(), Path::new("../../../blobs").join(WEIGHTS.2));
    assert_eq!(home.files().len(), 5);

    // A cache may be shared, so its files aren't private, as temporary ones are.
    fs::write(home.path("plain"), "").unwrap();
    let mode = |path: PathBuf| path.metadata().unwrap().permissions().mode();
    assert_eq!(mode(folder.join(CONFIG.0)), mode(home.path("plain")));
}

#[test]
fn what_python_has_fetched_is_not_fetched_again() {
    let (home, hub) = (Home::new(), Server::new(healthy));
    // Without symbolic links Python keeps a file in its snapshot. The blob is from some other commit.
    let kept = [(format!("snapshots/{COMMIT}/{}", CONFIG.0), CONFIG.1), (format!("blobs/{}", WEIGHTS.2), WEIGHTS.1)];
    for (path, text) in kept {
        fs::create_dir_all(home.path(&path).parent().unwrap()).unwrap();
        fs::write(home.path(&path), text).unwrap();
    }
    assert_has(&home.fetch(&hub.url, &[]).unwrap(), [CONFIG, WEIGHTS]);
    assert_eq!(hub.count("GET"), 0);
}

#[test]
fn a_new_commit_brings_only_what_has_changed() {
    let (home, hub) = (Home::new(), Server::new(|request| serve(request, LATER, NEW_CONFIG)));
    let old = home.fetch(&Server::new(healthy).url, &[]).unwrap();
    let new = home.fetch(&hub.url, &[]).unwrap();
    assert_has(&old, [CONFIG, WEIGHTS]);
    assert_has(&new, [NEW_CONFIG, WEIGHTS]);
    assert_eq!(hub.count("GET"), 1);
    assert_eq!(home.fetch(&hub.url, &[("HF_HUB_OFFLINE", "1")]).unwrap(), new);
}

#[test]
fn files_of_two_commits_are_not_mixed() {
    let hub = Server::new(|it| serve(it, if it.path.ends_with(CONFIG.0) { COMMIT } else { LATER }, CONFIG));
    assert_fails(Home::new().fetch(&hub.url, &[]), "changed in the meantime");
}

#[test]
fn a_cut_or_lost_blob_is_fetched_again() {
    let (home, hub) = (Home::new(), Server::new(healthy));
    home.fetch(&hub.url, &[]).unwrap();
    fs::write(home.path("blobs").join(WEIGHTS.2), "a").unwrap();
    fs::remove_file(home.path("blobs").join(CONFIG.2)).unwrap();
    assert_has(&home.fetch(&hub.url, &[]).unwrap(), [CONFIG, WEIGHTS]);
}

#[test]
fn fetches_at_once_download_once() {
    let slow = |request: &Request| Reply { pauses: [Duration::ZERO, Duration::from_millis(20)], ..healthy(request) };
    let (home, hub) = (Home::new(), Server::new(slow));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_has(&home.fetch(&hub.url, &[]).unwrap(), [CONFIG, WEIGHTS]));
        }
    });
    assert_eq!(hub.count("GET"), 2);
}

#[test]
fn a_wrong_body_never_enters_the_cache() {
    let cases = [
        (CONFIG, "<html>Please sign in</html>", None, "more than its 6 bytes"),
        (CONFIG, "hel", None, "only 3 of its 6 bytes"),
        (CONFIG, "hel", Some(6), "closed early"),
        (CONFIG, "<html>", None, "checksum"),
        (WEIGHTS, "abd", None, "checksum"),
        (WEIGHTS, "", None, "only 0 of its 3 bytes"),
    ];
    for ((name, ..), body, length, fragment) in cases {
        let hub = Server::new(move |request| match &*request.method {
            "GET" => Reply { body, length, ..healthy(request) },
            _ => healthy(request),
        });
        let home = Home::new();
        assert_fails(fetch_with(&home.settings(&hub.url, &[]), "org/name", &[name]), fragment);
        assert_eq!(home.files(), [] as [PathBuf; 0], "{fragment}");
    }
}

#[test]
fn what_is_no_hub_is_refused() {
    let replies: [fn() -> Reply; 3] = [
        || Reply::new(200, "<html>Please sign in</html>"),
        || Reply::new(200, "hello\n").with("X-Repo-Commit", COMMIT).with("ETag", "\"../name\""),
        || Reply::new(200, "hello\n").with("X-Repo-Commit", "../name").with("ETag", CONFIG.2),
    ];
    for reply in replies {
        let home = Home::new();
        assert_fails(home.fetch(&Server::new(move |_| reply()).url, &[]), "check HF_ENDPOINT");
        assert!(home.files().is_empty());
    }
    let circle = Server::new(|request| Reply::new(307, "").with("Location", &request.path));
    assert_fails(Home::new().fetch(&circle.url, &[]), "redirects");
}

#[test]
fn passing_failures_are_retried() {
    let hub = Server::new(|request| match (&*request.method, request.repeats) {
        ("HEAD", 0) => Reply::new(503, ""),
        ("HEAD", 1) => Reply::new(429, ""),
        ("GET", 0) => Reply::new(502, "<html>"),
        ("GET", 1) => Reply { body: "xy", length: Some(99), ..healthy(request) },
        _ => healthy(request),
    });
    assert_has(&Home::new().fetch(&hub.url, &[]).unwrap(), [CONFIG, WEIGHTS]);
    assert_eq!((hub.count("HEAD"), hub.count("GET")), (6, 6));
}

#[test]
fn retries_wait_and_end() {
    let (hub, start) = (Server::new(|_| Reply::new(503, "")), Instant::now());
    assert_fails(Home::new().fetch(&hub.url, &[]), "503");
    assert!(hub.count("HEAD") == 4 && start.elapsed() >= Duration::from_millis(10 + 20 + 40));

    let busy = |seconds| {
        Server::new(move |it| match it.repeats == 0 && it.method == "HEAD" && it.path.ends_with(CONFIG.0) {
            true => Reply::new(429, "").with("Retry-After", seconds),
            false => healthy(it),
        })
    };
    let start = Instant::now();
    Home::new().fetch(&busy(1).url, &[]).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_fails(Home::new().fetch(&busy(3600).url, &[]), "429");
}

#[test]
fn a_refusal_is_explained_and_not_retried() {
    let cases =
        [(401, "", "needs a token"), (401, TOKEN, "is invalid"), (403, TOKEN, "gated"), (404, TOKEN, "no such file")];
    for (status, token, fragment) in cases {
        let hub = Server::new(move |_| Reply::new(status, TOKEN));
        assert_fails(Home::new().fetch(&hub.url, &[("HF_TOKEN", token)]), fragment);
        assert_eq!(hub.requests().len(), 1);
    }
}

#[test]
fn silence_times_out_but_slowness_does_not() {
    let fetch = |pauses: [u64; 2], timeout| {
        let hub = Server::new(move |request| Reply { pauses: pauses.map(Duration::from_millis), ..healthy(request) });
        let (home, timeout) = (Home::new(), Duration::from_millis(timeout));
        let settings = Settings { etag_timeout: timeout, download_timeout: timeout, ..home.settings(&hub.url, &[]) };
        fetch_with(&settings, "org/name", &[CONFIG.0])
    };
    assert_fails(fetch([5000, 0], 100), "timed out");
    assert_fails(fetch([0, 5000], 300), "timed out");
    fetch([0, 400], 2000).unwrap();
}

#[test]
fn the_cached_copy_serves_when_the_hub_does_not() {
    let home = Home::new();
    let folder = home.fetch(&Server::new(healthy).url, &[]).unwrap();
    let down = Server::new(|_| Reply::new(503, ""));
    let portal = Server::new(|_| Reply::new(200, "<html>"));
    let corrupt = Server::new(|request| Reply { body: "abc", ..serve(request, LATER, NEW_CONFIG) });
    let silent = Server::new(|request| Reply { pauses: [Duration::from_secs(60); 2], ..serve(request, LATER, CONFIG) });
    for hub in [&down, &portal, &corrupt, &silent] {
        assert_eq!(home.fetch(&hub.url, &[("HF_HUB_ETAG_TIMEOUT", "1")]).unwrap(), folder);
        assert_eq!(fs::read_to_string(home.path("refs/main")).unwrap(), COMMIT);
    }
    assert_eq!(down.requests().len(), 1);
}

#[test]
fn offline_nothing_is_asked() {
    let (home, hub) = (Home::new(), Server::new(healthy));
    fetch_with(&home.settings(&Server::new(healthy).url, &[]), "org/name", &[CONFIG.0]).unwrap();
    assert_fails(home.fetch(&hub.url, &[("HF_HUB_OFFLINE", "1")]), "HF_HUB_OFFLINE is set");
    let folder = home.fetch(&Server::new(healthy).url, &[("HF_HUB_OFFLINE", "0")]).unwrap();
    for variable in [("HF_HUB_OFFLINE", "true"), ("HF_HUB_OFFLINE", "Yes"), ("TRANSFORMERS_OFFLINE", "ON")] {
        assert_eq!(home.fetch(&hub.url, &[variable]).unwrap(), folder);
    }
    assert!(hub.requests().is_empty());
}

/// As the real hub does, it redirects a renamed repository and a small file to itself, and a large file to storage.
#[test]
fn the_token_goes_to_the_hub_alone() {
    let storage = Server::new(|_| Reply::new(200, WEIGHTS.1).with("ETag", "\"its own\""));
    let location = format!("{}/blob?signature=1", storage.url);
    let hub = Server::new(move |request| {
        let redirect = |to: &str| Reply::new(302, "Found. Redirecting").with("Location", to);
        let describe = |to, etag| redirect(to).with("X-Repo-Commit", COMMIT).with("X-Linked-ETag", etag);
        match &*request.path {
            "/org/new/resolve/main/config.json" => describe("/api/resolve-cache?etag=1", format!("W/\"{}\"", CONFIG.2)),
            "/org/new/resolve/main/onnx/model.onnx" => describe(&location, WEIGHTS.2.into()).with("X-Linked-Size", 3),
            "/api/resolve-cache?etag=1" => Reply::new(200, CONFIG.1),
            path => redirect(&path.replace("/name/", "/new/")),
        }
    });
    assert_has(&Home::new().fetch(&hub.url, &[("HF_TOKEN", TOKEN)]).unwrap(), [CONFIG, WEIGHTS]);
    assert!(hub.requests().iter().all(|request| request.authorization == Some(format!("Bearer {TOKEN}"))));
    assert!(matches!(storage.requests()[..], [Request { authorization: None, .. }]));
}

#[test]
fn variables_rank_as_in_huggingface_hub() {
    let cache = |variables| read_settings(&[variables, &[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")][..]].concat());
    let all = [("HF_HUB_CACHE", "/a"), ("HUGGINGFACE_HUB_CACHE", "/b"), ("HF_HOME", "/c"), ("XDG_CACHE_HOME", "/d")];
    let user = std::env::home_dir().unwrap();
    let expected = ["/a", "/b", "/c/hub", "/d/huggingface/hub", ".cache/huggingface/hub"];
    for (first, expected) in expected.into_iter().enumerate() {
        assert_eq!(cache(&all[first..]).unwrap().cache, user.join(expected));
    }
    assert_eq!(cache(&[("HF_HUB_CACHE", ""), ("HF_HOME", "~/models")]).unwrap().cache, user.join("models/hub"));
    assert_eq!(cache(&[]).unwrap().endpoint, "https://huggingface.co/");
    assert_fails(cache(&[("HF_ENDPOINT", "mirror")]), "HF_ENDPOINT must be a URL");
    assert_fails(cache(&[("HF_HUB_DOWNLOAD_TIMEOUT", "long")]), "HF_HUB_DOWNLOAD_TIMEOUT must be");
}

#[test]
fn the_token_comes_from_a_variable_or_a_file() {
    let home = Home::new();
    let token = |variables: &[_]| home.settings("", variables).token;
    assert_eq!(token(&[]), None);
    let other = home.0.path().join("other");
    fs::write(home.0.path().join("token"), "hf_saved\r\n").unwrap();
    fs::write(&other, "hf_other").unwrap();
    let all =
        [("HF_TOKEN", "hf_new\n"), ("HUGGING_FACE_HUB_TOKEN", "hf_old"), ("HF_TOKEN_PATH", other.to_str().unwrap())];
    for (first, expected) in ["hf_new", "hf_old", "hf_other", "hf_saved"].into_iter().enumerate() {
        assert_eq!(token(&all[first..]).as_deref(), Some(expected));
    }
    assert_eq!(token(&[all[0], ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]), None);
    assert_fails(read_settings(&[("HF_TOKEN", &format!("{TOKEN}\nmore"))]), "HF_TOKEN has a character");
}
