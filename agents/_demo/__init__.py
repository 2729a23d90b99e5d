"""The agents of `postbus demo`: a workshop that digests texts."""
