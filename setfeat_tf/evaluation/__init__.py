"""The episodic test protocol and its statistics."""
