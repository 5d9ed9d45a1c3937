"""An app's data on this box and in the store. This does the work, and decides nothing."""
