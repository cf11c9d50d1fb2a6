//! Replacing files so that a crash at any moment leaves the old one or the new one.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::primitives::Reduction;
use crate::session::fit::extreme;
use crate::types::{Result, TensorData, bail, ensure};

const SUFFIX: &str = ".partial";

/// A file that is whole on the disk, under a hidden name beside the path that it is for. Dropping it removes it.
pub struct StagedFile {
    path: PathBuf,
    partial: PathBuf,
    /// Its lock tells others that its writer lives.
    file: File,
}

impl StagedFile {
    /// Has `write` fill a file that has the owner and the permissions of the one at `path`. Folders are created.
    pub fn new(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<Self> {
        Self::with_access_of(path, path, write)
    }

    /// As [`new`](Self::new). If there is no file at `path` yet, it is as private as the one at `other`.
    pub(crate) fn with_access_of(
        path: &Path,
        other: &Path,
        write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
    ) -> Result<Self> {
        let Some(name) = path.file_name() else { bail!("it names no file") };
        ensure!(path.is_file() || !path.exists(), "something that isn't a file has this name");
        fs::create_dir_all(folder_of(path))?;
        let prefix = format!(".{}.", name.display());
        remove_abandoned(folder_of(path), &prefix);

        let earlier = path.metadata().or_else(|_| other.metadata()).ok().filter(Metadata::is_file);
        let (partial, file) = create_locked(folder_of(path), &prefix, earlier.is_some())?;
        let staged = Self { path: path.into(), partial, file };
        earlier.map_or(Ok(()), |earlier| copy_access(&earlier, &staged.file))?;
        let mut writer = BufWriter::new(&staged.file);
        write(&mut writer)?;
        writer.into_inner().map_err(io::Error::from)?.sync_all()?;
        Ok(staged)
    }

    /// Moves it to its path.
    pub fn commit(self) -> Result<()> {
        Self::commit_all(&[self])
    }

    /// Moves files to their paths, in order. If one can't be moved, those before it are put back.
    pub fn commit_all(files: &[Self]) -> Result<()> {
        let Some((first, rest)) = files.split_first() else { return Ok(()) };
        let (mut undo, mut outcome) = (Vec::new(), Ok(()));
        for staged in files {
            // A second link keeps the old file, and spares the rename the time that freeing it takes.
            let (existed, old) = (staged.path.exists(), staged.partial.with_extension(format!("old{SUFFIX}")));
            let is_kept = !rest.is_empty() && fs::hard_link(&staged.path, &old).is_ok();
            outcome = fs::rename(&staged.partial, &staged.path);
            undo.push((&staged.path, existed, is_kept.then_some(old)));
            if outcome.is_err() {
                break;
            }
        }
        for (path, existed, old) in undo {
            match &old {
                Some(old) if outcome.is_err() => _ = fs::rename(old, path),
                None if outcome.is_err() && !existed => _ = fs::remove_file(path),
                _ => {}
            }
            _ = old.map(fs::remove_file);
        }
        // Not every system can sync a folder, and the files are whole either way.
        _ = File::open(folder_of(&first.path)).and_then(|folder| folder.sync_all());
        Ok(outcome?)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.partial);
    }
}

/// Refuses to replace a file by arrays of which one holds NaN, since it may be the last good copy.
pub(crate) fn keep_from_nan<'a>(path: &Path, arrays: impl Iterator<Item = (&'a str, &'a TensorData)>) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    for (name, data) in arrays.filter(|(_, data)| data.data_type().is_float()) {
        if extreme(data, Reduction::Max)?.is_nan() {
            bail!("'{name}' holds NaN, so the file is kept as it is; to look into that, save to a new path");
        }
    }
    Ok(())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A new file, locked. A file system without locks only keeps abandoned files.
fn create_locked(folder: &Path, prefix: &str, is_private: bool) -> io::Result<(PathBuf, File)> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let mut options = File::options();
    options.write(true).create_new(true);
    // Whoever opened it before it had its permissions could read all that is written later.
    if is_private {
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    loop {
        let number = WRITES.fetch_add(1, Ordering::Relaxed);
        let path = folder.join(format!("{prefix}{}-{number}{SUFFIX}", std::process::id()));
        let file = match options.open(&path) {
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

#[cfg(unix)]
fn copy_access(from: &Metadata, to: &File) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
    // Only root can give a file away. And what one group was allowed must not pass to another.
    _ = fchown(to, Some(from.uid()), None);
    let allowed = if fchown(to, None, Some(from.gid())).is_ok() { 0o777 } else { 0o707 };
    match to.set_permissions(PermissionsExt::from_mode(from.mode() & allowed)) {
        // A file system such as FAT has one mode for all its files.
        Err(_) if to.metadata()?.mode() == from.mode() => Ok(()),
        outcome => outcome,
    }
}

/// Elsewhere a new file takes its permissions from its folder.
#[cfg(not(unix))]
fn copy_access(_: &Metadata, _: &File) -> io::Result<()> {
    Ok(())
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

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn files_that_are_committed_together_all_change_or_none() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let paths = ["old", "new", "blocked"].map(|name| folder.path().join(name));
        fs::write(&paths[0], "before")?;
        let staged = paths.iter().map(|path| StagedFile::new(path, |file| file.write_all(b"after")));
        let staged = staged.collect::<Result<Vec<_>>>()?;
        fs::create_dir(&paths[2])?;
        assert!(StagedFile::commit_all(&staged).is_err());
        drop(staged);
        assert_eq!(fs::read_to_string(&paths[0])?, "before");
        assert_eq!(fs::read_dir(&folder)?.count(), 2);
        Ok(())
    }
}
