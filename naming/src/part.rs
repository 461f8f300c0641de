//! The two parts of a symbol, and how they share its length.

use crate::symbol::{MAX_SYMBOL_LEN, SEPARATOR, Symbol};
use crate::words::{clean, squeeze};

/// The characters that task and node have between them.
const ROOM: usize = MAX_SYMBOL_LEN - SEPARATOR.len();
/// The length that a task is cut to. It is fixed, so that the kernels of a layer are cut alike.
const CUT_TASK_LEN: usize = 60;
const HASH_DIGITS: usize = 6;

/// A task or a node on its way into a symbol.
pub(crate) struct Part {
    /// The text that was given and its count, which together tell this part from every other.
    original: (String, u32),
    cleaned: String,
    /// Which hash of the original follows the text: none at 0, the usual one at 1, and another
    /// for each time that hashes themselves collided.
    salt: u32,
}

impl Part {
    /// The task of a module's `call`th call.
    pub(crate) fn task(layer: &str, call: u32) -> Self {
        let root = layer.is_empty();
        let mut task = Self::new(layer, call, if root { "model" } else { "layer" }, "call");
        if root {
            task.salt = 0;
        }
        if task.cleaned.starts_with(|c: char| c.is_ascii_digit()) {
            task.cleaned.insert(0, 'm');
        }
        task
    }

    /// The same text, for a part whose identity and hash come from `original`.
    pub(crate) fn standing_for(mut self, original: &str) -> Self {
        original.clone_into(&mut self.original.0);
        self
    }

    /// The `ordinal`th node of this name in its task.
    pub(crate) fn node(name: &str, ordinal: u32) -> Self {
        Self::new(name, ordinal, "node", "")
    }

    fn new(text: &str, count: u32, if_empty: &str, count_prefix: &str) -> Self {
        let (mut cleaned, mut salt) = (clean(text), 0);
        if cleaned.is_empty() {
            (cleaned, salt) = (if_empty.to_owned(), 1);
        }
        if count > 1 {
            cleaned = format!("{cleaned}_{count_prefix}{count}");
        }
        Self { original: (text.to_owned(), count), cleaned, salt }
    }

    pub(crate) fn has_same_original(&self, other: &Self) -> bool {
        self.original == other.original
    }

    pub(crate) fn is_hashed(&self) -> bool {
        self.salt > 0
    }

    /// Gives this part a hash, or another one if it has one.
    pub(crate) fn rehash(&mut self) {
        self.salt += 1;
    }

    fn len(&self) -> usize {
        self.cleaned.len() + if self.is_hashed() { 1 + HASH_DIGITS } else { 0 }
    }

    fn spell(&self, limit: usize) -> String {
        if !self.is_hashed() && self.cleaned.len() <= limit {
            return self.cleaned.clone();
        }
        let text = squeeze(&self.cleaned, limit - 1 - HASH_DIGITS);
        format!("{text}_{:0HASH_DIGITS$x}", self.hash())
    }

    /// FNV-1a, folded. Users keep symbols in snapshots, so this function can never change.
    fn hash(&self) -> u64 {
        let (text, count) = &self.original;
        let bytes = self.salt.max(1).to_le_bytes().into_iter().chain(count.to_le_bytes());
        let hash = bytes.chain(text.bytes()).fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
        });
        (hash ^ (hash >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - 4 * HASH_DIGITS)
    }
}

/// Joins a task and a node, cutting them only if they do not fit.
pub(crate) fn join(task: &Part, node: &Part) -> Symbol {
    let task = task.spell(if task.len() + node.len() <= ROOM { ROOM } else { CUT_TASK_LEN });
    let node = node.spell(ROOM - task.len());
    Symbol::parse(&format!("{task}{SEPARATOR}{node}")).expect("cleaned parts make a legal symbol")
}
