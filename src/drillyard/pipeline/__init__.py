"""From a recipe to a finished run: resolve it into parts, check them, then train, record and export."""
