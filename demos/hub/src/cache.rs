//! A repository's folder in Hugging Face's cache.
//!
//! `blobs/ETAG` holds a file, `snapshots/COMMIT/NAME` links to it, and `refs/main` names the last commit.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::Entry;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, repository: &str) -> Self {
        let name = format!("models--{}", repository.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The snapshot that the main branch had when it was last seen.
    pub fn main(&self) -> Option<PathBuf> {
        Some(self.snapshot(fs::read_to_string(self.folder.join("refs/main")).ok()?.trim()))
    }

    pub fn set_main(&self, commit: &str) -> Result<PathBuf> {
        let snapshot = self.snapshot(commit);
        if self.main().as_ref() != Some(&snapshot) {
            let _lock = self.lock("main")?;
            self.write("refs", "main", |mut file| Ok(file.write_all(commit.as_bytes())?))?;
        }
        Ok(snapshot)
    }

    /// Puts a file in its snapshot. If it is there, nothing is written, so a cache may be read-only.
    pub fn add(&self, entry: &Entry, download: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let is_whole = |path: &Path| path.metadata().is_ok_and(|it| entry.size.is_none_or(|size| size == it.len()));
        let (link, etag) = (self.snapshot(&entry.commit).join(&entry.name), entry.checksum.as_str());
        if is_whole(&link) {
            return Ok(());
        }
        let _lock = self.lock(etag)?;
        // Python takes a repository without a folder of snapshots for corrupt, so this precedes the download.
        fs::create_dir_all(link.with_file_name("")).with_context(|| link.display().to_string())?;
        let blob = Path::new("blobs").join(etag);
        if !is_whole(&self.folder.join(&blob)) {
            self.write("blobs", etag, download)?;
        }
        if !is_whole(&link) {
            // The link is relative, so that the cache can move.
            let to_folder = PathBuf::from_iter(entry.name.split('/').map(|_| "..").chain([".."]));
            replace_link(&to_folder.join(blob), &link).with_context(|| link.display().to_string())?;
        }
        Ok(())
    }

    /// Waits for other processes, Python's among them, that write the same file.
    fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        let file = fs::create_dir_all(&self.locks).and_then(|()| File::create(&path));
        file.and_then(|file| file.lock().map(|()| file)).with_context(|| path.display().to_string())
    }

    /// The file appears only when it is whole. The caller holds its lock, and so may reuse what a killed process left.
    fn write(&self, folder: &str, name: &str, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let (folder, partial) = (self.folder.join(folder), self.folder.join(format!("{name}.incomplete")));
        let create = || File::options().read(true).write(true).create(true).truncate(true).open(&partial);
        let file = fs::create_dir_all(&folder).and_then(|()| create()).with_context(|| folder.display().to_string())?;
        let written = fill(&file).and_then(|()| Ok(file.sync_all()?));
        drop(file);
        written
            .and_then(|()| Ok(fs::rename(&partial, folder.join(name))?))
            .inspect_err(|_| _ = fs::remove_file(&partial))
    }
}

fn replace_link(target: &Path, link: &Path) -> io::Result<()> {
    if link.symlink_metadata().is_ok() {
        fs::remove_file(link)?;
    }
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    // On Windows a symbolic link takes a privilege.
    #[cfg(not(unix))]
    return fs::hard_link(link.with_file_name("").join(target), link);
}
