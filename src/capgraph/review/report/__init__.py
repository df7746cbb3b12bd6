"""The HTML report: what it says (`content`), what it keeps to itself (`discretion`), and the file (`page`)."""
