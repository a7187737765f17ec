"""The backend of the Review panel."""
