//! Replacing a file so that a crash at any moment leaves the old one or the new one.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::types::{Result, bail, ensure};

const SUFFIX: &str = ".partial";

/// Has `write` fill a new file beside `path`, which takes its place once it is on the disk. Folders are created.
pub fn replace(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else { bail!("it names no file") };
    ensure!(path.is_file() || !path.exists(), "something that isn't a file has this name");
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    fs::create_dir_all(folder)?;
    let prefix = format!(".{}.", name.display());
    remove_abandoned(folder, &prefix);

    let (partial, file) = create_locked(folder, &prefix)?;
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

/// A new file, whose lock tells others that its writer lives. A file system without locks only keeps abandoned files.
fn create_locked(folder: &Path, prefix: &str) -> io::Result<(PathBuf, File)> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    loop {
        let number = WRITES.fetch_add(1, Ordering::Relaxed);
        let path = folder.join(format!("{prefix}{}-{number}{SUFFIX}", std::process::id()));
        let file = match File::create_new(&path) {
            // Processes in other containers, or on other hosts, may have this one's id.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
            file => file?,
        };
        _ = file.lock();
        // Until it was locked, it looked abandoned.
        if path.try_exists()? {
            return Ok((path, file));
        }
    }
}

/// Removes what writers that were killed have left.
fn remove_abandoned(folder: &Path, prefix: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(|name| name.starts_with(prefix) && name.ends_with(SUFFIX))
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            _ = fs::remove_file(entry.path());
        }
    }
}
