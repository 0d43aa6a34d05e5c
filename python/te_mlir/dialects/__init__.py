"""Op classes and builders, generated from ODS."""
