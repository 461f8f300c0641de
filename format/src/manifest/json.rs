//! A manifest as JSON: its version, and the digest that it holds of its own text.
//!
//! The digest is the BLAKE3 hash of the file with zeros in place of the digest's digits. Early
//! manifests have no digest, so a second field, `revision`, tells those apart from a manifest
//! that has lost its digest.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::validate::validate;
use super::validate_open::validate_open;
use super::validate_steps::validate_steps;
use super::{FORMAT, Manifest};
use crate::error::Error;

const REVISION: u32 = 1;
const ZEROS: &str = "0000000000000000000000000000000000000000000000000000000000000000";

impl Manifest {
    /// Parses the text of [`MANIFEST_FILE`](super::MANIFEST_FILE), and checks that the manifest is
    /// consistent and has not changed since it was written. `path` names the file in errors.
    pub fn from_json(json: &[u8], path: &Path) -> Result<Self, Error> {
        /// The one field that every version of the format has.
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }

        let malformed = |error: serde_json::Error| Error::damaged(path, error);
        let Version { format } = serde_json::from_slice(json).map_err(malformed)?;
        let manifest: Self = match u32::try_from(format) {
            // Format 1 lacks only a buffer's `weight_file`, whose default is the file that it has.
            Ok(1..=FORMAT) => serde_json::from_slice(json).map_err(malformed)?,
            _ => return Err(Error::Version { found: format }),
        };
        let check_open =
            |open| validate_open(&manifest, open).map_err(|why| format!("`open`: {why}"));
        let checked = validate_steps(&manifest)
            .and_then(|()| validate(&manifest))
            .and_then(|()| manifest.open.as_ref().map_or(Ok(()), check_open))
            .and_then(|()| check_own_digest(json));
        checked.map(|()| manifest).map_err(|reason| Error::damaged(path, reason))
    }

    /// The text of [`MANIFEST_FILE`](super::MANIFEST_FILE), with a digest of itself.
    pub fn to_json(&self) -> String {
        #[derive(Serialize)]
        struct Stored<'m> {
            /// This comes first, so that the first string of zeros in the text is the digest and
            /// never a name from the model.
            digest: &'static str,
            #[serde(flatten)]
            manifest: &'m Manifest,
            revision: u32,
        }

        let stored = Stored { digest: ZEROS, manifest: self, revision: REVISION };
        let text = serde_json::to_string_pretty(&stored).expect("all its keys are strings");
        text.replacen(ZEROS, &blake3::hash(text.as_bytes()).to_hex(), 1)
    }
}

/// Fails if the digest in `json` does not match its text.
fn check_own_digest(json: &[u8]) -> Result<(), String> {
    #[derive(Deserialize)]
    struct Stored {
        digest: Option<String>,
        revision: Option<u32>,
    }

    let digest = match serde_json::from_slice(json).map_err(|error| error.to_string())? {
        Stored { digest: None, revision: None } => return Ok(()),
        Stored { digest: None, .. } => return Err("it has lost its digest".into()),
        Stored { digest: Some(digest), .. } => digest,
    };
    let text = String::from_utf8_lossy(json).replacen(&digest, ZEROS, 1);
    if blake3::hash(text.as_bytes()).to_string() != digest {
        return Err("it has changed since it was written".into());
    }
    Ok(())
}
