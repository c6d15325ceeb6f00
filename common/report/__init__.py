"""report.html: one file, with no script and no link, that shows how a run went."""
