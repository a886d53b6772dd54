"""Speed-ups, and the self-test that checks them. Every private torch or libc call lives here."""
