"""Public functions that propose boxes on a dataset."""
