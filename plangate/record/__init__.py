"""What runs did: the recorder's interface, and its store."""
