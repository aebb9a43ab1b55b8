"""Computes a link of a step again, in fp64 or at the subject's precision."""
