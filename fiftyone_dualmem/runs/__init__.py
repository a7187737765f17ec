"""Inspect, rename and delete a dataset's runs."""
