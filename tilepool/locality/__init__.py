"""Reads a jaxpr to find which inputs each output depends on, or says why it cannot."""
