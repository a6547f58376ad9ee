"""The command line. Each command parses its arguments, calls the API and prints; no other package prints."""
