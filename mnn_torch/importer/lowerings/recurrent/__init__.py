"""Recurrent layers, as ops and as loops."""
