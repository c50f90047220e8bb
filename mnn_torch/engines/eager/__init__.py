"""The shortcut that plain calls on the CPU take."""
