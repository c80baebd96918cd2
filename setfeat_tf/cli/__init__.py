"""Command-line parsing, signals, exit status and text output."""
