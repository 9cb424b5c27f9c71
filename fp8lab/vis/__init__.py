"""A comparison's data in; text and figures out. Judges nothing."""
