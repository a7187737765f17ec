"""Stream metrics and open-world metrics, with evaluation protocols, probes and baselines."""
