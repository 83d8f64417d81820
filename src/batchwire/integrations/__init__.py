"""The only modules that import Lightning or Accelerate."""
