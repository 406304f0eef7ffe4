"""The node agent: its loop, its HTTP server and its metric catalogue."""
