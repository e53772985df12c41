"""Counts the kernel functions that a process reaches. The counting is done in the lab, never on the host."""
