"""HTML reports and charts for studies and dataset checks."""
