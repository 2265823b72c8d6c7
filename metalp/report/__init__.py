"""Text, figures and HTML for a `Screening`."""
