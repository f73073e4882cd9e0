"""`bitroof bench`: checks bitroof and its peers against a reference, then times them together."""
