"""One reader for each kind of file that users bring."""
