"""What the frontends share."""

__all__ = ["recipe"]
