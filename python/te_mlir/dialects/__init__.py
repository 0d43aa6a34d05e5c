"""Op classes and builders, generated from ODS."""

__all__ = ["arith", "func", "math", "te"]
