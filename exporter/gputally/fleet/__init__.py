"""Many nodes' snapshots as rows, and what is wrong with each."""
