"""Self-contained web pages: the score report and the contact sheet."""
