"""The verdict on one action. A judge chains the steps of `check.CallCheck`, and the first that applies wins."""
