"""Independent posteriors that sufficient statistics determine."""
