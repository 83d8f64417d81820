"""The only modules that import Lightning, Accelerate or Gymnasium."""
