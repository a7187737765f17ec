"""Metrics, probes, baselines and reports."""
