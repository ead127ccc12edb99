"""Options, and resolving them once. Nothing is imported here, so that ``options`` loads without torch."""
