"""File formats, each read into one tree whose values know their lines."""
