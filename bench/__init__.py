"""Benchmarks. Each gives ratios against a peer, or against itself at another size, in one run."""
