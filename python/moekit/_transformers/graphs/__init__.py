"""A model's code as a graph: tracing it, reading its steps, and knowing when it is out of date."""
