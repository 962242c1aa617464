"""One module for each format that files of records come in."""
