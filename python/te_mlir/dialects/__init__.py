"""Op classes and builders, generated from ODS."""

__all__ = ["func", "te"]
