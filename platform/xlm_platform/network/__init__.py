"""Addresses: URIs, their passwords, and proxies."""
