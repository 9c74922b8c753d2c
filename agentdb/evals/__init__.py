"""Suites, judges, baselines and drift."""
