"""Runs models that were written for PyTorch on plans, by way of the FX importer.

`convert` gets its graphs from `_recording`, and the backend gets them from `torch.compile`. Both
run them as a `_program`, and keep what lasts from call to call with the model's `_weights`.
"""

__all__: list[str] = []
