"""Encoded bytes and regions in, samples out."""
