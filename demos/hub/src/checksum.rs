//! The hashes that name a file on the hub.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};

use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// A file's ETag: its SHA-256 if it is in Git LFS, and otherwise Git's SHA-1 of it as a blob.
pub struct Checksum(String);

impl Checksum {
    pub fn from_etag(etag: &str) -> Option<Self> {
        let digits = etag.trim_start_matches("W/").trim_matches('"');
        (is_hex(digits, 40) || is_hex(digits, 64)).then(|| Self(digits.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn matches(&self, mut file: &File) -> io::Result<bool> {
        file.rewind()?;
        let found = if self.0.len() == 64 {
            sha256(file)?
        } else {
            let header = format!("blob {}\0", file.metadata()?.len());
            digest(&SHA1_FOR_LEGACY_USE_ONLY, header.as_bytes().chain(file))?
        };
        Ok(found.eq_ignore_ascii_case(&self.0))
    }
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// The SHA-256 of some bytes, in hexadecimal.
pub fn sha256(bytes: impl Read) -> io::Result<String> {
    digest(&SHA256, bytes)
}

fn digest(algorithm: &'static Algorithm, bytes: impl Read) -> io::Result<String> {
    let (mut context, mut bytes) = (Context::new(algorithm), BufReader::new(bytes));
    while let piece @ [_, ..] = bytes.fill_buf()? {
        context.update(piece);
        let length = piece.len();
        bytes.consume(length);
    }
    Ok(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
}
