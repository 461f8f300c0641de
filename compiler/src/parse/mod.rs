//! Reads a `.kn` program into a [`Graph`](crate::graph::Graph) of fixed shapes.
//!
//! Text becomes tokens, then a syntax tree that prints back, then tasks and a graph. The first
//! mistake ends the reading. `docs/language.md` is the language's reference.

mod diagnostic;
mod expression;
mod lexer;
mod lower;
mod parser;
mod print;
mod source;
mod syntax;

pub(crate) use source::SourceFile;

use crate::error::{Error, Result};
use crate::import::{Dimensions, Imported};

/// Gives the program's graph, and its text in the standard layout.
pub(crate) fn import_program(
    file: &SourceFile,
    dimensions: &Dimensions,
) -> Result<(Imported, String)> {
    let import = || {
        let program = parser::parse(&file.text)?;
        Ok((lower::lower(&program, file, dimensions)?, program.to_string()))
    };
    import().map_err(|mistake: diagnostic::Mistake| Error::Invalid(mistake.render(file)))
}
