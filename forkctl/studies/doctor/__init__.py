"""Whether the fork is right, and faster, for one model on this machine."""
