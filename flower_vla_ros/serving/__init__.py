"""The policy server and its client. The client imports neither torch nor the web server."""
