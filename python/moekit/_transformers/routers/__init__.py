"""Routers: traced, recognised by what they compute, and rewritten around `route`."""
