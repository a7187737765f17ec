"""Results as tables, figures and pages, shared by panels, notebooks and report.html."""
