"""The imported graph, and what is known about its nodes."""
