//! Markdown tables.

/// Prints a table's title and header. The rows follow.
pub(crate) fn start(title: &str, columns: &[&str]) {
    println!("\n**{title}**\n");
    row(columns.iter().map(ToString::to_string));
    println!("|{}", "--:|".repeat(columns.len()));
}

pub(crate) fn row(cells: impl IntoIterator<Item = String>) {
    println!("| {} |", Vec::from_iter(cells).join(" | "));
}
