//! Replacing a file so that a crash at any moment leaves the old one or the new one.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::types::{Result, bail, ensure};

const SUFFIX: &str = ".partial";

/// Has `write` fill a new file beside `path`, which takes its place once it is on the disk. Folders are created.
pub fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { bail!("it names no file") };
    ensure!(path.is_file() || !path.exists(), "something that isn't a file has this name");
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    fs::create_dir_all(folder)?;
    let prefix = format!(".{}.", name.display());
    remove_abandoned(folder, &prefix);

    let partial =
        folder.join(format!("{prefix}{}-{}{SUFFIX}", std::process::id(), WRITES.fetch_add(1, Ordering::Relaxed)));
    let file = File::create(&partial)?;
    // The lock tells others that its writer lives. A file system without locks only keeps abandoned files.
    _ = file.lock();
    let finish = || {
        let mut writer = BufWriter::new(&file);
        write(&mut writer)?;
        writer.into_inner()?.sync_all()?;
        fs::rename(&partial, path)
    };
    finish().inspect_err(|_| _ = fs::remove_file(&partial))?;
    // Not every system can sync a folder, and the file is whole either way.
    _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// Removes what writers that were killed have left.
fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_partial =
            entry.file_name().to_str().is_some_and(|name| name.starts_with(prefix) && name.ends_with(SUFFIX));
        // An empty one may be a moment away from being locked.
        let has_bytes = || entry.metadata().is_ok_and(|it| it.is_file() && it.len() > 0);
        if is_partial && has_bytes() && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok()) {
            _ = fs::remove_file(entry.path());
        }
    }
}
